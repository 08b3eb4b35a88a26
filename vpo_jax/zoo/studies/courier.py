"""Set rewards over whole episodes, on an environment whose objectives conflict."""

from vpo_jax.zoo.studies.study import Study

COURIER = Study(
    title="Set rewards over whole episodes",
    description=(
        "A parcel travels three legs. At each the policy picks one of four carriers, none of which is fast, cheap and "
        "safe at once. weighted_best@k is the expected best of k journeys when those three objectives get random "
        "weights, and best@1 is one journey's score under equal weights.",
        "grpo trains that score, and max_at_k its best of 3. vpo_pool trains the weighted best of 3 separate "
        "episodes. vpo trains that of 3 attempts in one chat, and ordered_weighted_best@3 is that of a chat's three.",
        "Every method starts from one warm start (base): a 3-layer decoder of width 64, trained for "
        "{warm_start_steps} steps of 32 scripted chats, half with one attempt and half with three. The script takes a "
        "random offer 60% of the time, and otherwise the best in the objective in which the parcel leads.",
        "Each method then takes {steps} steps of 8 problems × 12 journeys at a rate of 3e-4, without KL. vpo's 12 are "
        "4 chats of 3. The metrics are for {prompts} unseen problems, 12 journeys each, at temperature 1. Seed {seed}.",
    ),
    tasks=("courier",),
    warm_start_steps=900,
    warm_start_attempts=3,
    steps=200,
    training={"prompts_per_step": 8, "group_size": 12, "learning_rate": 3e-4},
    arms={
        "grpo": {"method": "grpo"},
        "max_at_k": {"method": "max_at_k", "k": 3},
        "vpo_pool": {"method": "vpo_pool", "k": 3},
        "vpo": {"method": "vpo", "group_size": 4},
    },
    prompts=200,
    pool=12,
    metrics=("best@1", "weighted_best@3", "weighted_best@10", "ordered_weighted_best@3", "diversity", "unparsed"),
    headline="weighted_best@10",
    families=("weighted_best", "best"),
)
