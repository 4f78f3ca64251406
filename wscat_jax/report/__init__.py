"""What people read: a run's table and page, and the tables of many runs."""

from wscat_jax.report.page import Exhibits, render
from wscat_jax.report.verdicts import verdict

__all__ = ["Exhibits", "render", "verdict"]
