# RL on word problems, from the result of: toolgym train svamp-sft --out runs/svamp-sft
model: runs/svamp-sft
seed: 1 # with that run's seed, it would begin with the rows that it has just been shown
steps: 44
tasks_per_step: 8
group_size: 8
lora: {rank: 16, alpha: 32}
optimizer: {learning_rate: 2e-4, warmup_steps: 2, schedule: linear}
env:
  id: toolgym/SVAMP-v0
  kwargs: {rewrite: true}
  max_reply_tokens: 64
  max_turns: 2
eval: {tasks: 1000}
checkpoint: {best: false}
backend:
  kwargs: {cache_tokens: 60000} # so that an evaluated episode's first turn is still cached for its second
