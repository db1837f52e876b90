import numpy as np
import pytest
from scipy import stats

from gazeops.train.compare.interval import paired_difference


def test_one_seed_gives_the_paired_t_test():
    a, b = np.random.default_rng(0).normal(10, 2, (2, 1, 7))
    low, high = stats.ttest_rel(a[0], b[0]).confidence_interval()
    assert paired_difference(a, b, np.full(7, 30)) == pytest.approx(((low + high) / 2, (high - low) / 2))


def test_one_person_gives_welchs_test():
    random = np.random.default_rng(0)
    a, b = random.normal(10, 2, (5, 1)), random.normal(9, 1, (3, 1))
    low, high = stats.ttest_ind(a[:, 0], b[:, 0], equal_var=False).confidence_interval()
    assert paired_difference(a, b, np.array([9])) == pytest.approx(((low + high) / 2, (high - low) / 2))
    assert paired_difference(a[:1], b[:1], np.array([9])).margin is None
    assert paired_difference(a[:1].repeat(2, 1), a[:1].repeat(2, 1), np.array([1, 2])) == (0, 0)


def test_people_who_agree_by_chance_do_not_hide_the_seeds():
    a = np.array([[3.0, -1.0], [-2.0, 2.0], [-1.0, -1.0]])  # each person's mean is 0
    low, high = stats.ttest_1samp(a.mean(1), 0).confidence_interval()
    assert paired_difference(a, 0 * a, np.array([5, 5]), True).margin == pytest.approx((high - low) / 2)


def test_the_same_seeds_are_paired():
    random = np.random.default_rng(0)
    a, b = random.normal(0, 5, (4, 1)) + random.normal(10, 0.1, (2, 4, 1))
    low, high = stats.ttest_rel(a[:, 0], b[:, 0]).confidence_interval()
    assert paired_difference(a, b, np.array([9]), True).margin == pytest.approx((high - low) / 2)


@pytest.mark.parametrize("same_seeds", [False, True])
@pytest.mark.parametrize("faces", [[100] * 15, [300, 200, 40, 20, 20, 10, 10, 5]])
@pytest.mark.parametrize(("by_seed", "by_person", "by_both"), [(2, 0.2, 0.2), (0, 1, 0.2), (0.3, 0.3, 1)])
def test_equal_models_seldom_seem_to_differ(faces, by_seed, by_person, by_both, same_seeds):
    random, people, margins, wrong = np.random.default_rng(0), len(faces), [], 0
    for _ in range(500):
        hardness = random.normal(0, 10, people)
        a, b = (
            hardness
            + random.normal(0, by_seed, (3, 1))
            + random.normal(0, by_person, people)
            + random.normal(0, by_both, (3, people))
            for _ in range(2)
        )
        mean, margin = paired_difference(a, b, np.array(faces), same_seeds)
        wrong += abs(mean) > margin
        margins.append(margin)
    assert wrong <= 0.07 * 500
    shares = np.array(faces) / sum(faces)
    true_sd = np.sqrt(2 * (by_seed**2 / 3 + (by_person**2 + by_both**2 / 3) * np.sum(shares**2)))
    assert np.median(margins) < 4.5 * true_sd
