"""The VPRM paper's comparison, on short synthetic reports."""

from vpo_jax.evaluation.page import Excerpt
from vpo_jax.zoo.studies.study import Study
from vpo_jax.zoo.tasks.vprm.rob import RiskOfBias


def _problem(*_: object) -> list[Excerpt]:
    task = RiskOfBias(small=True)
    record = task.records("test")[0]
    gold = f"{', '.join(record['steps'])}; risk: {record['verdict']}"
    return [Excerpt("The problem", [("synthetic report", task.prompt(record)), ("gold", gold)], unfolded=True)]


VPRM = Study(
    title="Step rewards on synthetic trial reports",
    description=(
        "The policy labels the four steps of domain A, sequence generation, and then gives the risk of bias. The "
        "reports are synthetic, and half of them also quote a misleading finding of another study. "
        "This is a research tool, not clinical advice.",
        "grpo rewards only the verdict. names_only also rewards each step's name, and vprm each step's label too. "
        "sft imitates one gold trace for each report. A trace is coherent if its verdict is what the protocol's tree "
        "gives for its own labels. label_accuracy is the share of step labels that are right.",
        "Every method starts from one warm start (base): a 3-layer decoder of width 64, trained for "
        "{warm_start_steps} steps of 32 reports on noisy traces. Each label is drawn at random 30% of the time; the "
        "verdict follows from those labels, and is then drawn at random 30% of the time too.",
        "Each method then takes {steps} steps of 8 reports, with 8 rollouts on each, at a rate of 5e-4 and without "
        "KL. The metrics are for {prompts} unseen reports, 4 traces each, at temperature 1. Seed {seed}.",
    ),
    tasks=("rob",),
    warm_start_steps=300,
    warm_start_options={"script_noise": 0.3},
    steps=180,
    training={"prompts_per_step": 8, "learning_rate": 5e-4},
    arms={
        "sft": {"method": "sft", "candidates": 1, "task_options": {"script_noise": 0.0}},
        "grpo": {"method": "grpo", "task_options": {"rewards": "verdict"}},
        "names_only": {"method": "vprm", "task_options": {"rewards": "names+verdict"}},
        "vprm": {"method": "vprm"},
    },
    prompts=256,
    pool=4,
    metrics=("accuracy", "macro_f1", "coherence", "coherent_accuracy", "label_accuracy"),
    headline="coherent_accuracy",
    curves=("accuracy", "coherence", "coherent_accuracy", "label_accuracy", "no_gradient", "entropy"),
    pictures=_problem,
)
