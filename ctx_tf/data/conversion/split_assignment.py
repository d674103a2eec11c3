"""Assigns samples to splits, so that no image of val or test is also in train."""

from collections.abc import Callable, Collection, Mapping, Sequence

from ctx_tf.data.conversion.log import ConversionLog
from ctx_tf.data.conversion.samples import Sample
from ctx_tf.data.conversion.splits import SPLITS
from ctx_tf.data.dataset import AUTOMATIC_VAL_CAUSE

type Splits = dict[str, list[Sample]]


def assign_splits(
    digests: Mapping[Sample, str],
    select_val: Callable[[Sequence[Sample]], Collection[Sample]],
    log: ConversionLog,
) -> Splits:
    """Returns the splits that are not empty. The source's own splits are kept.

    Args:
        digests: Each sample, with the digest of its image.
        select_val: Selects val from the samples of train, if the source has no val.
        log: Receives the repairs and omissions.
    """
    splits = {name: [sample for sample in digests if sample.split == name] for name in SPLITS}
    assigned_images = {sample.image for sample in digests if sample.split}
    unassigned = [sample for sample in digests if sample.split is None]
    if not splits["train"]:
        splits["train"] = unassigned
    else:
        for sample in (sample for sample in unassigned if sample.image not in assigned_images):
            if splits["val"] or splits["test"]:
                log.omit(sample.image, "image in none of the splits")
            else:
                log.repair(sample.image, "image outside train, the only split, joined to it")
                splits["train"].append(sample)

    # Some datasets list the same images for training and for evaluation.
    train_digests = {digests[sample] for sample in splits["train"]}
    for name in ("val", "test"):
        if train_digests and train_digests <= {digests[sample] for sample in splits[name]}:
            log.repair(log.root, f"{name} repeats all of train, so the two were joined")
            train_images = {sample.image for sample in splits["train"]}
            splits["train"] += [x for x in splits[name] if x.image not in train_images]
            splits[name] = []

    _remove_held_out_from_train(splits, digests, log)
    if not splits["val"] and (val := select_val(splits["train"])):
        splits["val"] = [sample for sample in splits["train"] if sample in val]
        splits["train"] = [sample for sample in splits["train"] if sample not in val]
        log.repair(log.root, AUTOMATIC_VAL_CAUSE, f"{len(val)} of the images")
    return {name: samples for name, samples in splits.items() if samples}


def _remove_held_out_from_train(
    splits: Splits, digests: Mapping[Sample, str], log: ConversionLog
) -> None:
    held_out = {digests[sample]: sample.image for sample in [*splits["test"], *splits["val"]]}
    for sample in splits["train"]:
        if duplicate := held_out.get(digests[sample]):
            cause = "train image that is also in val or test"
            log.omit(sample.image, cause, f"kept there as {log.name(duplicate)}")
    splits["train"] = [sample for sample in splits["train"] if digests[sample] not in held_out]
