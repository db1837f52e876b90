"""Gaze data sets: recognise and read them, split them into folds, and serve their crops from a cache."""

from gazeops.train.data.dataset import Dataset, Subset
from gazeops.train.data.loader import Batch, Crops, Faces, load_crops
from gazeops.train.data.protocols import PROTOCOLS, Fold, make_folds
from gazeops.train.data.readers import open_dataset

__all__ = [
    "PROTOCOLS",
    "Batch",
    "Crops",
    "Dataset",
    "Faces",
    "Fold",
    "Subset",
    "load_crops",
    "make_folds",
    "open_dataset",
]
