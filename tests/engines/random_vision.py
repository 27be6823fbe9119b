"""`python random_vision.py TOKENIZER FOLDER` writes a tiny Qwen2-VL with random weights.

SGLang and vLLM's Rust frontend do not know SmolVLM. This model talks nonsense, but its images take
real tokens, and change what it writes.
"""

import sys

import torch
import transformers

TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write(source, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    start, end, image, video = tokenizer.convert_tokens_to_ids(TOKENS)
    text = {
        "vocab_size": len(tokenizer) + -len(tokenizer) % 64,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.1,
        "rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]},
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    # SGLang reads `in_chans`, as the published checkpoints spell it.
    vision = {"depth": 1, "embed_dim": 128, "num_heads": 2, "hidden_size": 128, "in_chans": 3}
    config = transformers.Qwen2VLConfig(
        text_config=text,
        vision_config=vision,
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    torch.manual_seed(0)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    images = transformers.Qwen2VLImageProcessor()
    videos = transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2VLProcessor(images, tokenizer, videos, TEMPLATE).save_pretrained(folder)
    images.save_pretrained(folder)


if __name__ == "__main__":
    write(*sys.argv[1:])
