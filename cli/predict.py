"""`gazeops predict` and `gazeops export`."""

import signal
from pathlib import Path
from typing import Annotated, Literal

import typer

from gazeops.errors import InputError

Model = Annotated[
    str | None, typer.Option(help="For a run of your own network: its package.module:factory again.")
]


def predict(
    checkpoint: Annotated[
        Path,
        typer.Argument(help="A run, a model or .onnx file, an L2CS-Net checkpoint, or hf://OWNER/REPO/FILE."),
    ],
    inputs: Annotated[list[str], typer.Argument(help="Photos, videos, folders of them, or camera[:N].")],
    out: Annotated[
        Path | None, typer.Option(help="The folder for gaze.csv and the copies with arrows.")
    ] = None,
    show: Annotated[bool, typer.Option("--show", help="Show the arrows in a window; Q closes it.")] = False,
    model: Model = None,
    cropped: Annotated[bool, typer.Option("--cropped", help="Each image is one ready face crop.")] = False,
    draw: Annotated[bool, typer.Option(help="Write copies with arrows.")] = True,
    max_frames: Annotated[int | None, typer.Option(help="Stop each video or camera after so many.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace earlier results in --out.")] = False,
    detector: Annotated[
        Path | None, typer.Option(help="A YuNet ONNX file, in place of the one from Hugging Face.")
    ] = None,
    min_confidence: Annotated[
        float, typer.Option(help="Keep faces that the detector is this sure of.")
    ] = 0.6,
    detect_size: Annotated[
        int | None,
        typer.Option(help="The longer side to look for faces at. Default: a photo's own; half for video."),
    ] = None,
    search_every: Annotated[
        int, typer.Option(help="In video, seek new faces on every Nth frame. 1 searches each frame whole.")
    ] = 3,
    batch_size: Annotated[int | None, typer.Option(help="Faces in each call of the model.")] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")
    ] = None,
    precision: Annotated[
        Literal["float32", "bfloat16", "auto"], typer.Option(help="auto takes bfloat16 where it is faster.")
    ] = "float32",
) -> None:
    """Estimate the gaze of every face in photos, videos or a camera's stream."""
    if out is None and not show:
        raise InputError("give --out for the results, or --show for a window, or both")
    from gazeops import predict as api

    finder = api.Detector(detector, min_confidence, detect_size)
    predictor = api.Predictor(
        checkpoint, device, cropped, finder, batch_size, precision, model=model, search_every=search_every
    )
    # An MP4 file that is not closed cannot be played, so SIGTERM ends the run as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        summary = api.predict(predictor, inputs, out, draw, max_frames, overwrite, show=show)
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(
        f"Frames: {summary.frames:,} ({summary.frames_without_faces:,} with no face). "
        f"Faces: {summary.faces:,}." + (f" Table: {summary.table}" if summary.table else "")
    )
    if summary.problems:
        raise InputError("\n  ".join(["some inputs could not be done in full:", *summary.problems]))


def export(
    checkpoint: Annotated[
        Path, typer.Argument(help="A run, a model file, an L2CS-Net checkpoint, or hf://OWNER/REPO/FILE.")
    ],
    file: Annotated[Path, typer.Argument(help="FILE.onnx, or FILE.pt2 for torch.export.")],
    model: Model = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="8-bit ONNX, for speed on a CPU. Needs --data.")
    ] = False,
    data: Annotated[str | None, typer.Option(help="Labelled faces, to calibrate and check int8 on.")] = None,
    max_loss: Annotated[
        float | None, typer.Option(help="Degrees by which int8 may raise the mean error. Default: 0.3.")
    ] = None,
    fold: Annotated[
        str | None, typer.Option(help="Of --data. Default: the fold that the model was trained for.")
    ] = None,
    cropped: Annotated[
        bool, typer.Option("--cropped", help="Take the data's crops as they are, even if unlike the model's.")
    ] = False,
) -> None:
    """Write a model, with its preprocessing, as one file that runs without gazeops."""
    if int8 and data is None:
        raise InputError("--int8 needs --data: labelled faces, to calibrate on and to check the error")
    if not int8 and (cropped or (data, max_loss, fold) != (None, None, None)):
        raise InputError("--data, --max-loss, --fold and --cropped are for --int8")
    from gazeops.models import load_model, quantise
    from gazeops.models.export import describe_crops, export_model, sample_inputs
    from gazeops.models.exported import OUTPUT

    loaded = load_model(checkpoint, model=model)
    if data is None:
        gap = export_model(loaded, file)
        print(f"Wrote {file}. At batch sizes 1 and 3 its angles are within {gap:.1g}° of the model's.")
    else:
        from gazeops.train.calibration import int8_rows

        allowed = quantise.MAX_LOSS_DEG if max_loss is None else max_loss
        quantise.check_int8_request(file, allowed)  # before any image is decoded
        check = quantise.export_int8(loaded, file, *int8_rows(loaded, data, fold, cropped), allowed)
        print(f"Wrote {file}. {check}")
    for name, example in sample_inputs(loaded, 1).items():
        print(f"  input  {name}: uint8 [batch, {', '.join(map(str, example.shape[1:]))}]")
    print(f"  output {OUTPUT}: float32 [batch, 2]")
    print(f"Cut each face as in training: {describe_crops(loaded.framing)}")
