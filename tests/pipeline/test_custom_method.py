"""A user's own method, with settings of its own."""

import csv
import dataclasses
import functools
import io
import signal
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import wscat_jax
from examples import ikl, mart, sparse_trades
from launch import main
from tests.support import (
    SETTINGS,
    LinearCase,
    assert_same_run,
    assert_trees_equal,
    epochs,
    read_settings,
    signal_at,
)
from wscat_jax import attacks, methods, objectives
from wscat_jax.data.prepared import prepare
from wscat_jax.pipeline import execute, resolve
from wscat_jax.training.method_checks import CONTRACT
from wscat_jax.utils.errors import Interrupted, UserError

MART = "--config.method=examples.mart:mart"
WEIGHT = "--config.method_settings.weight"
IGNORES_NORM = "reads settings.epsilon and not settings.norm"


def returning(make):
    def loss(settings, context, params, batch):
        return make(context.forward(params["model"], batch.images))

    return methods.Method(loss)


@dataclasses.dataclass
class Unfrozen:
    weight: float = 1.0


bare_loss = returning(lambda one: one.logits.sum())
unreduced = returning(lambda one: methods.Outcome(one.logits[:, 0], {}, (one,)))
passless = returning(lambda one: methods.Outcome(one.logits.sum(), {}, ()))
clashing = returning(lambda one: methods.Outcome(one.logits.sum(), {"epoch": 1.0}, (one,)))
short = methods.Method(lambda params, batch: 0)
hard = returning(lambda one: methods.Outcome(one.logits.sum(), {}, (one,)))._replace(
    teacher="standard"
)
unfrozen = mart.mart._replace(settings=Unfrozen)
forgetful = mart.mart._replace(init_state=ikl.init_state)
untaught = mart.mart._replace(teacher="mean-teacher")


def attacking(attack):
    """A method that trains on `attack(settings, keys, logits_fn, images, labels)`."""

    def loss(settings, context, params, batch):
        def logits_fn(images):
            return context.forward(params["model"], images).logits

        images = attack(settings, batch.keys, logits_fn, batch.images, batch.labels)
        attacked = context.forward(params["model"], images)
        return methods.Outcome(attacked.logits.sum(), {}, (attacked,))

    return methods.Method(loss, adversarial=True)


def climb(maximize, settings, keys, logits_fn, images, labels):
    return maximize(keys, logits_fn, images, epsilon=settings.epsilon, num_steps=1)


def scaled_in_l2(settings, keys, logits_fn, images, labels):
    assert settings.norm == "l2"
    return images + settings.epsilon / 8


def in_both_norms(settings, keys, logits_fn, images, labels):
    images = attacks.fgsm(keys, logits_fn, images, labels, epsilon=0.1, norm="l2")
    return attacks.fgsm(keys, logits_fn, images, labels, epsilon=settings.epsilon)


@jax.jit  # JAX traces it once, and later reuses that trace.
def jitted_ascent(keys, images, epsilon):
    return attacks.maximize_linf(keys, jnp.sum, images, epsilon=epsilon, num_steps=1)


bare_trades = attacking(lambda s, *a: objectives.trades(*a, epsilon=s.epsilon)[1].adversarial)
bare_pgd = attacking(lambda s, *a: attacks.pgd(*a, epsilon=2 * s.epsilon, unroll=False))
pgd_with_norm = attacking(lambda s, *a: attacks.pgd(*a, epsilon=s.epsilon, norm=s.norm))
linf_ascent = attacking(functools.partial(climb, attacks.maximize_linf))
l2_ascent = attacking(functools.partial(climb, attacks.maximize_l2))
jitted = attacking(lambda s, keys, _, images, __: jitted_ascent(keys, images, s.epsilon))
written_out = attacking(lambda s, _, __, images, ___: images + s.epsilon)
written_out_unmarked = written_out._replace(adversarial=False)
written_out_declared = written_out_unmarked._replace(reads={"epsilon"})
branching = attacking(lambda s, _, __, images, ___: images + 0.1 if s.epsilon else images)._replace(
    adversarial=False
)
fixed_radius = attacking(lambda s, _, __, images, ___: images + 8 / 255)
undeclared_in_l2 = attacking(scaled_in_l2)
written_out_in_l2 = undeclared_in_l2._replace(reads=["epsilon", "norm"])
declared_bare_pgd = bare_pgd._replace(reads=methods.ATTACK_READS)
derived_written_out = methods.METHODS["trades"]._replace(loss=written_out.loss)
both_norms = attacking(in_both_norms)
no_attack = hard._replace(teacher=None)
declared_no_attack = no_attack._replace(reads=())
misspelt = hard._replace(reads={"epsilon", "train.beta"})
one_name = hard._replace(reads="epsilon")
falsely_soft = hard._replace(reads={"soft_labels"})
secretly_soft = mart.mart._replace(reads=methods.ATTACK_READS)
derived_hard = methods.METHODS["rst"]._replace(loss=hard.loss)
derived_soft = methods.METHODS["cutmix"]._replace(
    loss=methods.METHODS["standard"].loss, teacher="standard"
)


def noisy_loss(settings, context, params, batch):
    key, noise_key = jax.random.split(context.state["key"])
    noise = 0.3 * jax.random.normal(noise_key, batch.images.shape[1:])
    noisy = batch._replace(images=batch.images + noise)
    outcome = methods.METHODS["standard"].loss(settings, context, params, noisy)
    return outcome._replace(state=context.state | {"key": key})


def init_awkward_state(num_classes, num_features):
    return {"key": jax.random.key(7), "queue": jnp.zeros((0, 3)), "least": jnp.full(2, jnp.inf)}


noisy = methods.Method(noisy_loss, teacher="mean_teacher", init_state=init_awkward_state)


@pytest.mark.parametrize(
    ("name", "norm", "cause"),
    [
        ("bare_trades", "l2", "attacks in linf"),
        ("bare_pgd", "l2", "attacks in linf"),
        ("linf_ascent", "l2", "attacks in linf"),
        ("both_norms", "l2", "attacks in linf"),
        ("jitted", "l2", "attacks in linf"),
        ("l2_ascent", "linf", "attacks in l2"),
        ("declared_bare_pgd", "l2", "attacks in linf"),
        ("written_out", "l2", IGNORES_NORM),
        ("written_out_unmarked", "l2", IGNORES_NORM),
        ("written_out_declared", "l2", IGNORES_NORM),
        ("branching", "l2", IGNORES_NORM),
        ("derived_written_out", "l2", IGNORES_NORM),
    ],
)
def test_a_method_that_attacks_in_another_norm_is_refused(name, norm, cause, tiny_flags, tmp_path):
    flags = [*tiny_flags, f"--config.method={__name__}:{name}", f"--config.norm={norm}"]
    for options in (["--dry-run"], []):
        with pytest.raises(UserError, match=f"norm is {norm}, .*{cause}. Call methods.apply_obj"):
            main.run(["train", f"--workdir={tmp_path / 'run'}", *flags, *options])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        (f"{__name__}:bare_trades", "linf"),
        (f"{__name__}:both_norms", "linf"),
        (f"{__name__}:written_out", "linf"),
        (f"{__name__}:pgd_with_norm", "l2"),
        (f"{__name__}:l2_ascent", "l2"),
        (f"{__name__}:written_out_in_l2", "l2"),
        (f"{__name__}:undeclared_in_l2", "l2"),
        (f"{__name__}:fixed_radius", "l2"),
        (f"{__name__}:no_attack", "l2"),
        (f"{__name__}:declared_no_attack", "l2"),
        ("examples.ikl:ikl", "l2"),
        ("examples.mart:mart", "l2"),
        ("examples.srst_awr:srst_awr", "l2"),
        ("examples.sparse_trades:sparse_trades", "l2"),
    ],
)
def test_a_method_that_heeds_the_norm_is_accepted(name, norm, tiny_flags, tmp_path):
    flags = [*tiny_flags, f"--config.method={name}", f"--config.norm={norm}"]
    assert name in main.run(["train", "--dry-run", f"--workdir={tmp_path}", *flags])


@pytest.mark.parametrize("attack_loss", ["kl", "cross_entropy"])
def test_apply_objective_passes_on_the_runs_whole_attack(attack_loss):
    case = LinearCase()  # It is 15% through its run.
    attack = {"norm": "l2", "epsilon": 0.2, "epsilon_ramp": 0.3, "attack_loss": attack_loss}
    attack |= {"attack_steps": 3, "attack_step_share": 0.5}
    settings = methods.Settings(**attack, label_smoothing=0.1, own=sparse_trades.SparseSettings())
    context = methods.Context(case.forward, None, 0.15, None)
    outcome = sparse_trades.loss(settings, context, {"model": case.weights}, case.batch)
    expected, aux = objectives.trades(
        case.batch.keys,
        functools.partial(case.forward, case.weights),
        case.batch.images,
        case.batch.labels,
        norm="l2",
        epsilon=0.1,
        num_steps=3,
        step_size=0.05,
        attack_loss=attack_loss,
        label_smoothing=0.1,
    )
    np.testing.assert_allclose(outcome.passes[1].features, aux.adversarial.reshape(6, 4), atol=1e-6)
    np.testing.assert_allclose(outcome.loss, expected + 0.1 * aux.adversarial.mean(), rtol=1e-5)


def test_marts_loss_is_the_papers():
    case = LinearCase()
    settings = dataclasses.replace(SETTINGS, epsilon=0.0, own=mart.MartSettings())
    context = methods.Context(case.forward, None, 0.5, None)
    outcome = mart.loss(settings, context, {"model": case.weights}, case.batch)
    shares = np.array(jax.nn.softmax(case.batch.images.reshape(6, 4) @ case.weights))
    true = np.eye(3, dtype=bool)[case.batch.labels]
    expected = -np.log(shares[true]) - np.log(1 - shares[~true].reshape(6, 2).max(axis=1))
    assert outcome.loss == pytest.approx(expected.mean(), rel=1e-3)


@pytest.mark.parametrize(
    "given",
    [
        f"{MART} --config.train.soft_labels=true",
        f"{MART} --config.train.weight_perturbation=0.01",
        "--config.method=examples.ikl:ikl --config.train.soft_labels=true",
        f"--config.method={__name__}:derived_soft --config.train.soft_labels=true",
    ],
)
def test_an_option_that_a_method_uses_is_accepted(given, tiny_flags, tmp_path, monkeypatch):
    monkeypatch.setattr(execute, "compile_stages", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        main.run(["train", f"--workdir={tmp_path}", *tiny_flags, *given.split()])


@pytest.mark.slow
def test_it_trains_and_its_settings_are_set_stored_and_compared(unbroken, tiny_flags, tmp_path):
    taught = [*tiny_flags, f"--config.data.pseudo_labels={unbroken}/pseudo_labels.npz", MART]
    for name, weight, given in (("default", 5, []), ("half", 0.5, [f"{WEIGHT}=1/2"])):
        main.run(["train", f"--workdir={tmp_path / name}", *taught, *given])
        first, _, last = epochs(tmp_path / name)
        assert last["loss"] == pytest.approx(last["ce"] + weight * last["kl"])
        assert last["loss"] < first["loss"]
    rows = csv.DictReader(io.StringIO(main.run(["tables", "--format=csv", str(tmp_path)])))
    assert [row["Settings"] for row in rows] == [f"method_settings.weight={w}" for w in (5.0, 0.5)]
    with pytest.raises(UserError, match=r"weight is 0\.5 there and 5\.0 here"):
        main.run(["train", f"--workdir={tmp_path / 'half'}", *taught, f"{WEIGHT}=5"])
    main.run(["evaluate", f"--workdir={tmp_path / 'half'}"])  # That needs no method.
    assert read_settings(tmp_path / "half").method_settings == {"method_settings.weight": 0.5}


@pytest.mark.slow
def test_hidden_labels_change_no_weight_of_a_method_that_asks_which_images_are_labelled(
    unbroken, tiny_flags, tmp_path, monkeypatch, no_evaluation
):
    def scrambled(*arguments, **options):
        data = prepare(*arguments, **options)
        data.dataset.train.labels[data.split.unlabeled] = 7
        return data

    command = ["train", *tiny_flags, f"--config.data.pseudo_labels={unbroken}/pseudo_labels.npz"]
    command += ["--config.method=examples.srst_awr:srst_awr", "--config.train.soft_labels=true"]
    main.run([*command, f"--workdir={tmp_path / 'true'}"])
    monkeypatch.setattr(resolve, "prepare", scrambled)
    main.run([*command, f"--workdir={tmp_path / 'scrambled'}"])
    first, _, last = epochs(tmp_path / "true")
    assert last["loss"] == pytest.approx(last["ce"] + 4 * last["kd"] + 20 * last["awr"])
    assert last["loss"] < first["loss"]
    assert_trees_equal(wscat_jax.load(tmp_path / "true"), wscat_jax.load(tmp_path / "scrambled"))


@pytest.mark.slow
def test_it_resumes_with_its_stored_settings(tiny_flags, tmp_path, monkeypatch, no_evaluation):
    command = ["train", f"--workdir={tmp_path}"]
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        signal_at(patch, signal.SIGTERM, 3)
        main.run([*command, *tiny_flags, MART, f"{WEIGHT}=0.5"])
    with pytest.raises(UserError, match=f"add {MART} or"):
        main.run(command)
    main.run([*command, MART])
    last = epochs(tmp_path)[-1]
    assert last["loss"] == pytest.approx(last["ce"] + 0.5 * last["kl"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["examples.ikl:ikl", f"{__name__}:noisy"])
def test_a_methods_state_is_checkpointed(
    name, unbroken, tiny_flags, tmp_path, monkeypatch, no_report
):
    taught = [*tiny_flags, f"--config.data.pseudo_labels={unbroken}/pseudo_labels.npz"]
    command = ["train", *taught, f"--config.method={name}"]
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        signal_at(patch, signal.SIGTERM, 11)
        main.run([*command, f"--workdir={tmp_path / 'stopped'}"])
    for folder in ("stopped", "whole"):
        main.run([*command, f"--workdir={tmp_path / folder}"])
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (f"{MART} {WEIGHT}=-1", "weight is -1.0, but must be not negative"),
        (f"{MART} {WEIGHT}=heavy", "must be of type float"),
        (f"{MART} {WEIGHT}s=1", "Did you mean 'method_settings.weight'"),
        (f"{WEIGHT}=1", "wscat has no settings of its own"),
        ("--config.method=examples.mart:loss", "must be a wscat_jax.methods.Method"),
        ("--config.method=examples.mart:smart", "has no attribute 'smart'"),
        ("--config.method=nowhere:mart", "No module named 'nowhere'"),
        (f"--config.method={__name__}:bare_loss", f"gave no Outcome. {CONTRACT}"),
        (f"--config.method={__name__}:unreduced", "loss has shape (8,)"),
        (f"--config.method={__name__}:passless", "at least one Pass"),
        (f"--config.method={__name__}:clashing", "may not be called epoch"),
        (f"--config.method={__name__}:short", f"4 were given. {CONTRACT}"),
        (f"--config.method={__name__}:unfrozen", "@dataclass(frozen=True)"),
        (
            f"--config.method={__name__}:forgetful",
            "gives float32[10, 10], but its Outcome's state is None",
        ),
        (
            f"--config.method={__name__}:hard --config.train.soft_labels=1",
            "ignores train.soft_labels",
        ),
        (
            f"--config.method={__name__}:falsely_soft --config.train.soft_labels=1",
            "ignores train.soft_labels",
        ),
        (
            f"--config.method={__name__}:derived_hard --config.train.soft_labels=1",
            "ignores train.soft_labels",
        ),
        (
            f"--config.method={__name__}:secretly_soft --config.train.soft_labels=1",
            'has no "soft_labels" in its reads',
        ),
        (f"--config.method={__name__}:misspelt", "unknown name 'train.beta' in its reads"),
        (f"--config.method={__name__}:one_name", "needs a set of names"),
        (f"--config.method={__name__}:untaught", "Did you mean 'mean_teacher'"),
    ],
)
def test_mistakes_get_one_line_before_any_work(given, message, tiny_flags, tmp_path, capsys):
    assert main.main(["train", f"--workdir={tmp_path / 'run'}", *tiny_flags, *given.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()
