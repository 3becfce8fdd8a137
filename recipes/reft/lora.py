"""The baseline: LoRA on every layer's queries and values, by peft and a plain training loop."""

from typing import Any

import peft
import torch
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from recipes.reft.task import Request


def tuned(
    net: Any,
    tokenizer: Any,
    train: list[Request],
    epochs: int,
    batch_size: int,
    lr: float,
    seed: int,
) -> Any:
    """`net` with a trained adapter of rank 4. The loss is on the answers' tokens alone."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"])
    net = peft.get_peft_model(net, config)
    weights = [parameter for parameter in net.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(weights, lr)
    rows = []
    for request in train:
        text = tokenizer.apply_chat_template(
            request.chat, add_generation_prompt=True, tokenize=False
        )
        prompt, answer = (
            tokenizer.encode(part, add_special_tokens=False)
            for part in (text, request.answer + tokenizer.eos_token)
        )
        rows.append((torch.tensor(prompt + answer), torch.tensor([-100] * len(prompt) + answer)))
    batches = [
        batch for _ in range(epochs) for batch in torch.randperm(len(rows)).split(batch_size)
    ]
    for step, batch in enumerate(tqdm(batches, desc="LoRA", unit="step")):
        ids, labels = zip(*(rows[index] for index in batch), strict=True)
        optimizer.param_groups[0]["lr"] = lr * (1 - step / len(batches))
        optimizer.zero_grad()
        # Padding on the right needs no mask, as no token sees a later one.
        net(
            input_ids=pad_sequence(list(ids), batch_first=True).to(net.device),
            labels=pad_sequence(list(labels), batch_first=True, padding_value=-100).to(net.device),
        ).loss.backward()
        optimizer.step()
    return net
