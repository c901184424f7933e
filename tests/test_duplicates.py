"""Near-duplicate detection."""

import itertools
import json

import numpy as np

from mimir_dlm_plugin.tokenization.duplicates import find_duplicate_groups

RNG = np.random.default_rng(0)
TEXTS = [" ".join(f"word{number}" for number in RNG.zipf(1.2, 60)) for _ in range(200)]


def find_groups(responses, prompts=None):
    prompts = prompts or [""] * len(responses)
    return find_duplicate_groups(
        [prompt + response for prompt, response in zip(prompts, responses, strict=True)], prompts, responses
    )


def test_edited_copies_are_grouped_with_their_original():
    words = TEXTS[0].split()
    variants = [
        TEXTS[0] + "\n",
        TEXTS[0].upper().replace(" ", ",  "),
        " ".join([*words[:20], "edit", *words[21:40], "other", *words[41:]]),
        " ".join(words[:48]),
        f"Re: {TEXTS[0]} Sent from my phone",
    ]
    assert find_groups(TEXTS + variants) == [[0, *range(200, 205)]]


def test_text_without_spaces_is_compared_by_character():
    texts = ["".join(map(chr, RNG.integers(0x4E00, 0x5000, 50))) for _ in range(20)]
    assert find_groups([*texts, texts[3][:25] + "的" + texts[3][26:]]) == [[3, 20]]


def test_shared_boilerplate_does_not_make_records_duplicates():
    for count in (8, 200):
        assert find_groups([f"{TEXTS[0]} name{index} number {index}" for index in range(count)]) == []
        assert find_groups(["Yes."] * count, [f"{TEXTS[0]} {text[:40]}" for text in TEXTS[:count]]) == []


def test_different_responses_to_one_prompt_are_not_duplicates():
    assert find_groups(["the first answer", "another reply", *TEXTS], [TEXTS[0]] * 2 + TEXTS[::-1]) == []


def test_groups_equal_those_of_a_quadratic_search(shared_directory):
    with (shared_directory / "corpus/wikipedia.jsonl").open() as file:
        originals = [json.loads(line)["text"].split() for line, _ in zip(file, range(100), strict=False)]
    rng = np.random.default_rng(0)
    deletion_rates = rng.choice([0.02, 0.06, 0.3, 0.5], len(originals))
    edited = [
        [word for word in words if rng.random() > rate] for words, rate in zip(originals, deletion_rates, strict=True)
    ]
    bigram_sets = [set(itertools.pairwise(words)) for words in originals + edited]
    expected = [
        [left_index, right_index]
        for left_index, left in enumerate(bigram_sets)
        for right_index, right in enumerate(bigram_sets)
        if left_index < right_index and len(left & right) / len(left | right) > 0.6
    ]
    assert len(expected) > 30
    assert find_groups([" ".join(words) for words in originals + edited]) == expected
