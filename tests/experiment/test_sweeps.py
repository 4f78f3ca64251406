import shutil

from launch import main
from wscat_jax import config as configuration
from wscat_jax.experiment import run, sweeps
from wscat_jax.utils import files


def test_reproduce_skips_finished_runs(unbroken, tiny_flags, tmp_path, monkeypatch):
    trained = []

    def pretend(settings, directory, plugins):
        trained.append((settings.run.method, settings.run.seed))
        shutil.copytree(unbroken, directory, ignore=shutil.ignore_patterns("checkpoints"))
        stored = files.read_json(directory / "config.json")
        files.write_json(
            directory / "config.json", stored | {"config": configuration.as_stored(settings)}
        )

    monkeypatch.setattr(run, "train", pretend)
    command = ["reproduce", "digits", f"--workdir={tmp_path}", *tiny_flags[1:]]
    main.run([*command, "--seeds=1"])
    main.run([*command, "--seeds=1,2"])
    assert len(trained) == len(set(trained)) == 20


def test_the_tables_have_the_papers_rows():
    assert [len(sweeps.rows(table)) for table in "12345"] == [12, 4, 4, 4, 6]
    assert [row.method for row in sweeps.rows("5", "cifar10")] == ["wscat", "rst"]
