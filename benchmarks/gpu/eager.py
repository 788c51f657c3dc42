"""The peer: the same architectures in eager PyTorch fp16, with random weights, which do not affect its speed.

It is a standalone script, so that it can run in another interpreter. Its arguments are a JSON object of the fields of
`Workload`. For each variant, it prints the best batch size and its clips a second, timed from resized
frames in host memory to the best rows in host memory.
"""

import json
import statistics
import sys
import time
from typing import Any, NamedTuple

import torch
import transformers

_LARGE_VISION_CONFIG = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
}
_CANDIDATE_COUNT = 384
_HEAD_TOKEN_COUNT = 8
_SENTENCE_DIM = 384
_WARM_UP_RUNS = 2


class Workload(NamedTuple):
    device: str
    row_count: int
    has_reranker: bool
    variants: list[tuple[float, bool]]
    """The images for each clip, and whether the head runs."""
    batch_sizes: list[int]
    run_count: int


class EagerModel(torch.nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.encoder = transformers.SiglipVisionModel(transformers.SiglipVisionConfig())
        self.reranker = None
        if workload.has_reranker:
            config = transformers.SiglipVisionConfig(image_size=256, **_LARGE_VISION_CONFIG)
            self.reranker = transformers.SiglipVisionModel(config)
        self.backbone = transformers.GPT2Model(transformers.GPT2Config())
        self.input_projection = torch.nn.Linear(_SENTENCE_DIM, 768)
        self.output_projection = torch.nn.Linear(768, _SENTENCE_DIM)
        self.matrix = torch.nn.Buffer(torch.randn(workload.row_count, 768 + _SENTENCE_DIM) / 32)

    def forward(self, images: torch.Tensor, reranker_images: torch.Tensor, runs_head: bool) -> list[torch.Tensor]:
        """There is one of `reranker_images` for each clip, and at least as many `images`."""
        embeddings = self._encode_images(self.encoder, images)[: len(reranker_images)]
        logits = embeddings @ self.matrix[:, :768].T
        if runs_head:
            context = self.input_projection(logits.softmax(1) @ self.matrix[:, 768:])
            output = self.backbone(inputs_embeds=context[:, None].repeat(1, _HEAD_TOKEN_COUNT, 1), use_cache=False)
            logits += self.output_projection(output.last_hidden_state[:, -1]) @ self.matrix[:, 768:].T
        outputs = list(logits.topk(min(_CANDIDATE_COUNT, len(self.matrix))))
        if self.reranker:
            outputs.append(self._encode_images(self.reranker, reranker_images))
        return [output.cpu() for output in outputs]

    def _encode_images(self, encoder: Any, images: torch.Tensor) -> torch.Tensor:
        pixels = images.to(self.matrix.device).permute(0, 3, 1, 2).half() / 127.5 - 1
        embeddings: torch.Tensor = encoder(pixel_values=pixels).pooler_output
        return embeddings


@torch.inference_mode()
def main() -> None:
    workload = Workload(**json.loads(sys.argv[1]))
    with torch.device(workload.device):
        model = EagerModel(workload).half().eval()
    for images_per_clip, runs_head in workload.variants:
        rate_by_batch_size = {}
        for batch_size in workload.batch_sizes:
            images = torch.randint(
                256, (max(round(batch_size * images_per_clip), batch_size), 224, 224, 3), dtype=torch.uint8
            )
            reranker_images = torch.randint(256, (batch_size, 256, 256, 3), dtype=torch.uint8)
            durations = []
            for _ in range(_WARM_UP_RUNS + workload.run_count):
                start_time = time.perf_counter()
                model(images, reranker_images, runs_head)
                durations.append(time.perf_counter() - start_time)
            rate_by_batch_size[batch_size] = batch_size / statistics.median(durations[_WARM_UP_RUNS:])
        print(json.dumps([images_per_clip, runs_head, *max(rate_by_batch_size.items(), key=lambda item: item[1])]))


if __name__ == "__main__":
    main()
