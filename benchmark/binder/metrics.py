"""FG-ARI, which asks whether slots are objects, and DCI, which asks whether blocks are factors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.stats import entropy
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.metrics import adjusted_rand_score

Array = NDArray[Any]


def fg_ari(owners: Array, masks: Array) -> float:
    """Agreement of the winning slot in `masks` (slots, h, w) with `owners` (h, w), where that is not background, 0."""
    return float(adjusted_rand_score(owners[owners > 0], masks.argmax(0)[owners > 0]))


def match(owners: Array, masks: Array) -> tuple[Array, Array, Array]:
    """Pair the visible objects (counted from 0) with slots for the greatest total soft IoU, and give those IoUs."""
    objects = np.unique(owners[owners > 0])
    truth, soft = (owners.ravel() == objects[:, None]).astype(float), masks.reshape(len(masks), -1)
    overlap = truth @ soft.T
    iou = overlap / (truth.sum(1)[:, None] + soft.sum(1) - overlap)
    rows, slots = linear_sum_assignment(iou, maximize=True)
    return objects[rows].astype(int) - 1, slots, iou[rows, slots]


def probe(codes: Array, factors: Array, exact: bool = False) -> tuple[Array, Array]:
    """Importances (dimensions, factors) and test accuracies of boosted trees fitted on the first 75% of the rows.

    The paper's trees, `exact`, try every dimension at each split. Trying the square root of their number is that
    many times quicker.
    """
    cut = len(codes) * 3 // 4
    importances, accuracies = [], []
    for labels in factors.T:
        trees = GradientBoostingClassifier(max_features=None if exact else "sqrt", random_state=0)
        importances.append(trees.fit(codes[:cut], labels[:cut]).feature_importances_)
        accuracies.append(trees.score(codes[cut:], labels[cut:]))
    return np.stack(importances, 1), np.array(accuracies)


def by_block(importance: Array, blocks: int) -> Array:
    pooled: Array = importance.reshape(blocks, -1, importance.shape[1]).sum(1)
    return pooled


def disentanglement(importance: Array) -> float:
    """1 when each row serves one factor, 0 when each serves all alike. Rows count by their importance."""
    importance = importance + 1e-11
    return float(np.average(1 - entropy(importance, base=importance.shape[1], axis=1), weights=importance.sum(1)))


def completeness(importance: Array) -> float:
    """1 when each factor lives in one row, 0 when it is spread evenly over all."""
    return float(np.mean(1 - entropy(importance + 1e-11, base=len(importance), axis=0)))
