"""The automatic split on generated thumbnails. test_splits.py covers it through conversions."""

from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ctx_tf.data.conversion.automatic_split import PreviousSplit, select_val_samples
from ctx_tf.data.conversion.near_duplicates import find_similar_pairs
from ctx_tf.data.conversion.samples import Instance, Sample
from ctx_tf.images.inspection import ImageInfo


def select_val_names(thumbnails):
    """`thumbnails` maps file names to uint8 [16, 16, 3]."""
    instances = [Instance("cat", (0, 0, 1, 1))]
    names = {Sample(Path(x), Path(x), instances, None, x): x for x in thumbnails}
    infos = {sample: ImageInfo((64, 48), 1, name, 1, None) for sample, name in names.items()}
    by_sample = {sample: thumbnails[name] for sample, name in names.items()}
    return {names[x] for x in select_val_samples(names, infos, by_sample, PreviousSplit(None))}


def create_frames(random, frame_count):
    """Returns noisy views of one static scene."""
    scene = random.integers(0, 250, (16, 16, 3), np.uint8)
    return scene + random.integers(0, 5, (frame_count, 16, 16, 3), np.uint8)


@given(
    st.integers(0, 2**32 - 1), st.lists(st.sampled_from([1, 2, 10, 40]), min_size=2, max_size=12)
)
def test_select_val_samples_stays_near_a_fifth(seed, frame_counts):
    random = np.random.default_rng(seed)
    thumbnails = {
        f"{seed}_{video_index}/{index}.jpg": frame
        for video_index, frame_count in enumerate(frame_counts)
        for index, frame in enumerate(create_frames(random, frame_count))
    }
    count = len(thumbnails)
    assert max(1, int(0.12 * count)) <= len(select_val_names(thumbnails)) <= max(1, 0.35 * count)


def test_select_val_samples_groups_frames_with_unrelated_names():
    random = np.random.default_rng(0)
    thumbnails = {
        f"{random.integers(10**9)}_{video_index}.jpg": frame
        for video_index in range(10)
        for frame in create_frames(random, 20)
    }
    val = select_val_names(thumbnails)
    assert len(val) == 20 * len({name.split("_")[1] for name in val}) > 0


def test_find_similar_pairs_does_not_match_merely_similar_images():
    frames = create_frames(np.random.default_rng(0), 500)
    frames[400] = frames[7] + 2  # The same image with another exposure.
    pairs = find_similar_pairs(frames, np.ones(499, bool))
    assert {frozenset(pair) for pair in pairs.tolist()} == {frozenset([7, 400])}


def test_select_val_samples_groups_dissimilar_frames_named_after_one_video():
    random = np.random.default_rng(0)
    thumbnails = {
        f"clip{video_index}_MOV-{index}_jpg.jpg": create_frames(random, 1)[0]
        for video_index in range(10)
        for index in range(8)
    }
    val = select_val_names(thumbnails)
    assert len(val) == 8 * len({name.split("_")[0] for name in val}) > 0
