# Supervised training on word problems' own solutions, on two CPU cores. `svamp` follows it with RL.
# It needs a clone of https://github.com/arkilpatel/SVAMP in the working folder.
model: HuggingFaceTB/SmolLM2-360M-Instruct
steps: 80
tasks_per_step: 8
group_size: 1
algorithm: {name: sft, episodes: solutions}
lora: {rank: 16, alpha: 32}
optimizer: {learning_rate: 7e-4, warmup_steps: 3, schedule: linear}
env:
  id: toolgym/SVAMP-v0
  max_reply_tokens: 64
  max_turns: 2
eval: {tasks: 16} # `svamp` begins by scoring this run on all 1,000
checkpoint: {every: 20, best: false}
