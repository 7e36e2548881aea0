"""The seconds that a GRPO step's matrix products would take alone, on this CPU.

Every product is counted at the best rate that torch has: oneDNN's, on weights that were packed beforehand.
The rates are measured on the model's own matrices in turn, so that the weights come from memory.
"""

import json
from statistics import median

import torch
import workload

from toolgym_trainer.system.process import keep_freed_memory

MANY_ROWS = 1024


@torch.inference_mode()
def pass_seconds(weights: list[torch.Tensor], rows: int, repeats: int) -> float:
    inputs = {width: torch.randn(rows, width).to(weights[0].dtype) for width in {w.shape[1] for w in weights}}
    packed, times = [torch.ops.mkldnn._reorder_linear_weight(weight, rows) for weight in weights], []
    for _ in range(repeats + 1):
        started = workload.now()
        for weight in packed:
            torch.ops.mkldnn._linear_pointwise(inputs[weight.shape[1]], weight, None, "none", [], "")
        times.append(workload.now() - started)
    return median(times[1:])


def main() -> None:
    keep_freed_memory()
    arguments = workload.flags(__doc__).parse_args()
    model, dtype = workload.load_model(arguments.model), getattr(torch, arguments.precision)
    *blocks, head = [each.weight.to(dtype) for each in model.modules() if isinstance(each, torch.nn.Linear)]
    samples, prompt_tokens = arguments.prompts * arguments.group, arguments.prompts * arguments.prompt_len
    decoding = pass_seconds([*blocks, head], samples, 20)
    in_blocks, in_head = (pass_seconds(each, MANY_ROWS, 3) / MANY_ROWS for each in (blocks, [head]))
    steps = arguments.new_tokens - 1  # the first token comes with the prompt
    sampling = prompt_tokens * in_blocks + steps * decoding
    update = 3 * (prompt_tokens * in_blocks + samples * steps * (in_blocks + in_head))
    figures = {"step_s": sampling + update, "generate_s": sampling, "decoding_step_s": decoding}
    print(json.dumps({name: round(value, 4) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
