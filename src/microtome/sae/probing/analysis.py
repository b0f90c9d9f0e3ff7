"""`microtome.probe`: which features predict a label, and whether they beat simpler classifiers.

After Bricken et al. (2024), "Using Dictionary Learning Features as Classifiers".

1. `pooling`: represent each text by each feature's maximum, and by its mean activation.
2. `predictors`: rank the features by their F-statistic on the training split.
3. Fit the logistic regressions of `directions` on the top features, all features, mean activations and a bag of words.
4. Compare the classifiers, and test the top features (`significance`), on the held-out texts.
"""

import re

import numpy as np

from microtome.core import progress
from microtome.core.arrays import Array
from microtome.core.errors import validate_seed
from microtome.core.statistics import estimate_proportion
from microtome.data.labelled import read_labelled_texts
from microtome.data.tables import Table
from microtome.directions.baselines import build_bag_of_tokens
from microtome.directions.classifiers import fit_cross_validated_logistic
from microtome.directions.logistic_regression import Matrix
from microtome.directions.scores import estimate_accuracy_difference
from microtome.directions.selection import select_final_folds
from microtome.directions.splits import Split, build_folds
from microtome.model import Model, isolate_torch_state
from microtome.sae.probing.pooling import pool_texts
from microtome.sae.probing.predictors import find_predictors, rank_features
from microtome.sae.probing.result import ALL_FEATURES, BAG_OF_WORDS, PLAIN_PROBE, ProbeResult
from microtome.sae.provenance import build_provenance
from microtome.sae.storage import DictionaryLike, load_dictionary

TOP_FEATURE_COUNTS = (1, 5, 20)
_WORD_OR_SYMBOL = re.compile(r"\w+|[^\w\s]")


@isolate_torch_state()
def probe(model: Model, dictionary: DictionaryLike, labelled: Table, *, seed: int = 0) -> ProbeResult:
    """Fit classifiers on a dictionary's features and on simpler inputs, and compare them on held-out texts.

    Parameters
    ----------
    model
        The model that the dictionary belongs to.
    dictionary
        A dictionary, or its directory or hub name.
    labelled
        A table with `text`, `label` and optionally `split`. Every choice is made on the training split.
    seed
        The seed of the split, where the table has none, and of the folds that select the penalty.

    Returns
    -------
    ProbeResult
        Each classifier's held-out accuracy, and the features that best separate the classes.

    Raises
    ------
    InputError
        If the dictionary belongs to another model, or `labelled` has fewer than two classes, too few texts in a
        class, or a text in both splits.

    Examples
    --------
    >>> neurons = microtome.Dictionary.of_neurons(model, 1)
    >>> rows = [{"text": f"It was {month} {day}", "label": month} for month in ("May", "June") for day in range(1, 11)]
    >>> accuracy = microtome.probe(model, neurons, rows).accuracy["all features"]
    """
    validate_seed(seed)
    dictionary = load_dictionary(dictionary).bind_to_model(model)
    data = read_labelled_texts(model, labelled, seed)
    pooled = pool_texts(model, [dictionary], data)
    (features,) = pooled.max_features  # [text, feature]
    ranked_features = rank_features(features, data)

    classifier_inputs = {
        f"top {count}": features[:, ranked_features[:count]].toarray()
        for count in TOP_FEATURE_COUNTS
        if count < dictionary.width
    }
    classifier_inputs[ALL_FEATURES] = features
    classifier_inputs[PLAIN_PROBE] = pooled.mean_activations
    word_lists = [_WORD_OR_SYMBOL.findall(text.lower()) for text in data.texts]
    classifier_inputs[BAG_OF_WORDS] = build_bag_of_tokens(word_lists, data.is_test)
    split = Split(data.labels, data.clusters if data.groups is None else data.groups, data.is_test)
    is_correct = _evaluate_classifiers(classifier_inputs, split, seed)

    majority_class = np.bincount(split.training_labels).argmax()
    test_clusters = split.test_clusters
    return ProbeResult(
        provenance=build_provenance(model, seed, dictionary),
        dictionary=dictionary.name,
        classes=data.classes,
        train_texts=int((~data.is_test).sum()),
        test_texts=int(data.is_test.sum()),
        accuracy={
            name: estimate_proportion(outcomes, source=f"the accuracy of {name}", clusters=test_clusters)
            for name, outcomes in is_correct.items()
        },
        majority=float((split.test_labels == majority_class).mean()),
        beyond_plain=estimate_accuracy_difference(is_correct[ALL_FEATURES], is_correct[PLAIN_PROBE], test_clusters),
        beyond_words=estimate_accuracy_difference(is_correct[ALL_FEATURES], is_correct[BAG_OF_WORDS], test_clusters),
        predictors=find_predictors(model, dictionary, features, data, max(TOP_FEATURE_COUNTS)),
    )


def _evaluate_classifiers(inputs_by_name: dict[str, Matrix], split: Split, seed: int) -> dict[str, Array]:
    """Fit a logistic regression to each input, and return whether it classifies each test text correctly."""
    folds = select_final_folds(build_folds(split, seed))
    is_correct = {}
    for name, inputs in progress.track_progress(inputs_by_name.items(), "Fitting classifiers"):
        classifier = fit_cross_validated_logistic(inputs[~split.is_test], split.training_labels, folds)
        is_correct[name] = classifier.compute_logits(inputs[split.is_test]).argmax(1) == split.test_labels
    return is_correct
