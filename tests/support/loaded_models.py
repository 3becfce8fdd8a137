"""Models with an adapter or with quantised weights."""

import peft
import torch
import transformers


def adapted(net, folder):
    config = peft.LoraConfig(
        r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(net, config).eval()


def quantised(net, folder, repack=False):
    """With `repack`, it acts as on a CPU with AVX512-BF16, where such narrow layers would fail."""
    net.save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    net = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu", dtype=torch.float32
    )
    assert not net.model.layers[0].mlp.down_proj.weight.is_floating_point()
    for module in net.modules():
        module.support_avx512bf16_for_cpu = repack
    return net
