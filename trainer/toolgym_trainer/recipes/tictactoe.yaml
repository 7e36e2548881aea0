# A small chat model learns PettingZoo's tic-tac-toe against random moves, on two CPU cores.
# For self-play: env.kwargs.opponent=self eval.kwargs.opponent=random
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 20
tasks_per_step: 6
group_size: 8
optimizer:
  learning_rate: 2e-5
env:
  id: toolgym/TicTacToe-v0
  max_reply_tokens: 4
eval:
  tasks: 128
