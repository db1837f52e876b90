"""`gazeops predict` and `gazeops export`."""

from pathlib import Path
from typing import Annotated

import typer

Checkpoint = Annotated[Path, typer.Argument(help="A model file, a run's folder or an L2CS-Net checkpoint.")]


def export(
    checkpoint: Checkpoint,
    file: Annotated[Path, typer.Argument(help="FILE.onnx, or FILE.pt2 for torch.export.")],
) -> None:
    """Write a model, with its preprocessing, as one file that runs without gazeops."""
    from gazeops.models import load_model
    from gazeops.models.export import OUTPUT, export_model, sample_inputs

    model = load_model(checkpoint)
    gap = export_model(model, file)
    print(f"Wrote {file}. At batch sizes 1 and 3 its angles are within {gap:.1g}° of the model's.")
    for name, example in sample_inputs(model, 1).items():
        print(f"  input  {name}: uint8 [batch, {', '.join(map(str, example.shape[1:]))}]")
    print(f"  output {OUTPUT}: float32 [batch, 2]")
