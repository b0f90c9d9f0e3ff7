"""The time to probe every layer, compared with TransformerLens or nnsight, and scikit-learn.

python benchmarks/probes.py CORPUS [--model NAME] [--texts COUNT] [--peers NAME ...]

CORPUS is JSON Lines with `text`, an integer `label` and `split`, optionally compressed with gzip. All contenders
select each layer's pooling (last token or mean) and penalty by cross-validation, and answer with each layer's test
accuracy. microtome also fits its differences of means and baselines; its causal test has no peer, and is not run.

Each peer collects activations as in activations.py, and scikit-learn warm-starts along the penalties.
"""

import argparse
import gzip
import json
from functools import partial
from itertools import islice

import numpy as np
from activations import PEERS, prepare_peer_collection
from harness import DEVICE, compare_contenders
from sklearn.linear_model import LogisticRegressionCV
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import microtome
lazy from microtome.data.labelled import read_labelled_data
lazy from microtome.directions.fitting import fit_probes
lazy from microtome.directions.splits import split_texts

POOLINGS = ["last", "mean"]
PEER_BATCH_SIZE = 32
PEER_PENALTIES = [1e4, 1e3, 1e2, 1e1]
PEER_FOLD_COUNT = 3
ACCURACY_TOLERANCE = 0.04  # about two standard errors of an accuracy on 400 test texts


def read_rows(arguments):
    with (gzip.open if arguments.corpus.endswith(".gz") else open)(arguments.corpus, "rt") as file:
        return [json.loads(line) for line in islice(file, arguments.texts)]


def prepare_microtome(arguments):
    model = microtome.load(arguments.model, device=DEVICE, dtype="float32")
    rows = read_rows(arguments)
    # Resolve the lazy imports before the timer starts, as the peers' imports are.
    _ = read_labelled_data, split_texts, fit_probes, microtome.collect_activations

    def probe_layers():
        data = read_labelled_data(model, rows)
        split = split_texts(data.classes, data.labels, data.clusters, is_test=data.given_test_mask)
        collected = microtome.collect_activations(model, data.ids, "resid_post", POOLINGS)
        activations = {
            (layer, pooling): collected[f"resid_post.{layer}", pooling].numpy()
            for layer in range(model.n_layers)
            for pooling in POOLINGS
        }
        return [fit.logistic_scores.accuracy.value for fit in fit_probes(activations, data.ids, split).layers]

    return probe_layers


def score_layer(activations, labels, is_test):
    """Return the test accuracy for one layer's `activations`, [pooling, text, d_model]."""
    results = []
    for values in activations:
        inputs = StandardScaler().fit(values[~is_test]).transform(values)
        classifier = LogisticRegressionCV(alphas=PEER_PENALTIES, cv=PEER_FOLD_COUNT, scoring="neg_log_loss")
        classifier.fit(inputs[~is_test], labels[~is_test])
        test_accuracy = (classifier.predict(inputs[is_test]) == labels[is_test]).mean()
        results.append((classifier.scores_.mean(0).max(), test_accuracy))
    return max(results)[1]


def prepare_peer(arguments, peer_name):
    collect_texts = prepare_peer_collection(peer_name, arguments.model)
    rows = read_rows(arguments)
    labels = np.array([row["label"] for row in rows])
    is_test = np.array([row["split"] == "test" for row in rows])

    def probe_layers():
        activations = collect_texts([row["text"] for row in rows], None, POOLINGS, PEER_BATCH_SIZE).numpy()
        with threadpool_limits(1, "blas"):  # as in microtome, so that two thread pools do not compete
            return [score_layer(values, labels, is_test) for values in activations]

    return probe_layers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    arguments = parser.parse_args()

    contenders = {"microtome": partial(prepare_microtome, arguments)}
    for name in arguments.peers:
        contenders[f"{name} and scikit-learn"] = partial(prepare_peer, arguments, name)
    title = f"A probe at every layer of {arguments.model}, on {arguments.texts:,} texts"
    compare_contenders(title, contenders, tolerance=ACCURACY_TOLERANCE)


if __name__ == "__main__":
    main()
