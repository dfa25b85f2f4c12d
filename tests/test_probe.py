import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from aptdet_cli.evaluation import logistic_regression


def test_fitting_in_chunks_from_a_file_gives_scikit_learns_classifier(tmp_path, monkeypatch):
    monkeypatch.setattr(logistic_regression, "CHUNK", 64)
    random = np.random.default_rng(0)
    labels = np.sort(random.integers(0, 4, 300))  # as class folders are, so that no chunk is typical
    features = np.memmap(tmp_path / "features", np.float32, "w+", shape=(300, 12))
    features[:] = (random.normal(0, 0.6, (4, 12))[labels] + random.normal(5, 1, (300, 12))) * np.arange(12)
    fitted, scored = np.flatnonzero(np.arange(300) % 3), np.arange(0, 300, 3)
    ours = logistic_regression.LogisticRegression(features, labels, fitted, torch.device("cpu"))
    theirs = make_pipeline(StandardScaler(), LogisticRegression()).fit(features[fitted], labels[fitted])
    probabilities = ours.logits(torch.from_numpy(features[scored])).softmax(dim=1).detach()
    np.testing.assert_allclose(probabilities, theirs.predict_proba(features[scored]), atol=0.01)
    assert ours.accuracy(features, labels, scored) == theirs.score(features[scored], labels[scored]) < 1
