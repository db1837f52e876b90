"""Faces in photos and video -> gaze angles, a table and copies with arrows."""

from gazeops.models.detector import Detector
from gazeops.predict.faces import Face
from gazeops.predict.outputs import Summary, predict
from gazeops.predict.predictor import Predictor
from gazeops.predict.smoothing import Smoothing
from gazeops.predict.sources import Frame

__all__ = ["Detector", "Face", "Frame", "Predictor", "Smoothing", "Summary", "predict"]
