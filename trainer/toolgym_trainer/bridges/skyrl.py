"""toolgym's tasks as one skyrl-gym environment."""

from toolgym_trainer.bridges.rows import SKYRL_ENV


def register_with_skyrl() -> None:
    """Register the environment `toolgym`, which plays the rows that `export_rows` wrote."""
    from skyrl_gym.envs.registration import register, registry

    if SKYRL_ENV not in registry:
        register(SKYRL_ENV, "toolgym_trainer.bridges.skyrl_env:TaskEnv")
