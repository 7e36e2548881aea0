"""What each algorithm's name stands for. A recipe may change any part."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantages": "dr_grpo", "average": "fixed"},
    "rloo": {"advantages": "rloo", "average": "fixed"},
    "reinforce_pp": {"advantages": "reinforce_pp"},
    # Yu et al. (2025), "DAPO: An Open-Source LLM Reinforcement Learning System at Scale"
    "dapo": {"loss_settings": {"clip_low_threshold": 0.8, "clip_high_threshold": 1.28}, "refill": 4},
    "gspo": {"loss": "gspo", "average": "episodes"},
    "cispo": {"loss": "cispo"},
    "ppo": {"advantages": "gae"},
    "ippo": {"advantages": "gae"},
    "mappo": {"advantages": "gae", "critic": "central"},
    "sft": {"advantages": "one", "loss": "cross_entropy"},
    # Agarwal et al. (2024), "On-Policy Distillation of Language Models"
    "distill": {"advantages": "zero", "kl": 1.0},
}
