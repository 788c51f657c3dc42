"""SmolVLM's input format, with one tile for each image. Its own processor needs torchvision and makes 17 tiles."""

import io

import numpy as np
from PIL import Image

from agent.media.frames import Pixels

END_TOKEN = "<end_of_utterance>"


def format_prompt(prompt: str, prefill: str, image_token_count: int = 0) -> str:
    """Apply the chat template. The reply continues `prefill`."""
    image = f"<fake_token_around_image><global-img>{'<image>' * image_token_count}<fake_token_around_image>"
    prompt, prefill = (text.replace("<", "< ") for text in (prompt, prefill))  # Neither may contain a special token.
    return f"<|im_start|>User:{image if image_token_count else ' '}{prompt}{END_TOKEN}\nAssistant: {prefill}".rstrip()


def decode_tile(jpeg: bytes, size: int) -> Pixels:
    """Return the image, stretched to shape `(size, size, 3)`."""
    return np.asarray(Image.open(io.BytesIO(jpeg)).convert("RGB").resize((size, size), Image.Resampling.LANCZOS))
