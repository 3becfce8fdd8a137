"""A model with a LoRA adapter, and a site in it."""

import peft

import intervene as iv

SITE = iv.Site("block_output", layer=0, token=-1)


def lora(net, **options):
    options |= {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}
    task = "CAUSAL_LM" if net.can_generate() else None
    options["fan_in_fan_out"] = net.config.model_type == "gpt2"
    return peft.get_peft_model(net, peft.LoraConfig(task_type=task, **options)).eval()
