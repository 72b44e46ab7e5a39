"""Export DINOv2-small and DETR-ResNet-50 to ONNX. Needs torch, transformers, onnx, and timm with its torchvision.

Usage: export_models.py FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForObjectDetection

MODELS = {
    "dinov2": (AutoModel, "facebook/dinov2-small", 224, ("pooler_output",)),
    "detr": (AutoModelForObjectDetection, "facebook/detr-resnet-50", 480, ("logits", "pred_boxes")),
}


class Selected(torch.nn.Module):
    """The model with plain tensors as its outputs."""

    def __init__(self, model, outputs):
        super().__init__()
        self.model, self.outputs = model, outputs

    def forward(self, pixel_values):
        result = self.model(pixel_values=pixel_values)
        return tuple(result[name] for name in self.outputs)


def export(folder, name):
    kind, repository, side, outputs = MODELS[name]
    model = Selected(kind.from_pretrained(repository, attn_implementation="eager"), outputs).eval()
    partial = folder / f"{name}.partial"
    with torch.no_grad():
        torch.onnx.export(
            model,
            (torch.rand(1, 3, side, side),),
            partial,
            input_names=["pixel_values"],
            output_names=list(outputs),
            opset_version=17,
            dynamo=False,
        )
    partial.replace(folder / f"{name}.onnx")


if __name__ == "__main__":
    for name in MODELS:
        export(Path(sys.argv[1]), name)
