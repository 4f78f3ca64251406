"""What people read: a run's table and page, and the tables of many runs."""

from wscat_jax.report.page import Exhibits, render

__all__ = ["Exhibits", "render"]
