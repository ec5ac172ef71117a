"""How often 95% intervals hold the true value, in simulated runs: `python tests/studies/intervals.py [RUNS]`.

The first table has one edited model. The second has targets and seeds, and the third the bias of the worst case.
"""

import sys

import numpy as np
from scipy.special import ndtr

from eraselab.metrics.balance import complement
from eraselab.metrics.intervals import difference, exactly, harmonic_mean
from eraselab.metrics.resampling import ENOUGH_TARGETS, SLOTS, Clusters, over_models
from eraselab.metrics.worst_case import lowest

LAYOUTS = {  # concepts, prompts for each, seeds for each
    "1 concept, 4 prompts, 2 seeds": (1, 4, 2),
    "1 concept, 4 prompts, 8 seeds": (1, 4, 8),
    "3 concepts, 4 prompts, 4 seeds": (3, 4, 4),
    "1 concept, 33 prompts, 5 seeds": (1, 33, 5),
    "1 concept, 1 prompt, 100 seeds": (1, 1, 100),
    "10 concepts, 2 prompts, 2 seeds": (10, 2, 2),
    "35 concepts, 2 prompts, 2 seeds": (35, 2, 2),
}


class World:
    """Images of one cluster are alike: it has a rate of its own, with a correlation of 0.2 between its images."""

    def __init__(self, random, concepts, prompts, seeds):
        self.random, self.size = random, concepts * prompts * seeds
        image = np.arange(self.size)
        concept, prompt = image // (prompts * seeds), image // seeds
        self.group = concept if concepts >= 5 else prompt if prompts > 1 else image
        self.codes = concept, concept, concepts + prompt, concepts * (1 + prompts) + image
        self.reseed()

    def reseed(self):
        """Other bootstrap signs, so that coverage does not rest on one lucky set."""
        start = self.random.integers(1024)
        self.clusters = Clusters(np.zeros(self.size, int), *(codes + start for codes in self.codes))

    def hits(self, rate):
        rates = self.random.beta(4 * rate, 4 * (1 - rate), self.group.max() + 1)
        return self.random.random(self.size) < rates[self.group]

    def values(self):
        return self.random.normal(0, 0.5, self.group.max() + 1)[self.group] + self.random.normal(0, 1, self.size)


def score(erased, others, survives, kept):
    return harmonic_mean(complement(erased.clusters.percent(survives)), others.clusters.percent(kept))


def true_score(survives, keeps):
    return 200 * (1 - survives) * keeps / (1 - survives + keeps)


def coverage(layout, runs):
    random = np.random.default_rng(0)
    world, others = World(random, *layout), World(random, 35, 2, 2)
    held = {}
    for _ in range(runs):
        world.reseed()
        ordinary, extreme = random.uniform(0.2, 0.8), random.uniform(0.001, 0.1)
        survives, kept = world.hits(ordinary), others.hits(0.85)
        # The rival agrees with it on about half of the images, and is worse at erasing on the rest.
        rival = (
            np.where(random.random(world.size) < 0.5, survives, world.hits(ordinary + 0.1)),
            np.where(random.random(others.size) < 0.5, kept, others.hits(0.85)),
        )
        ours, truth = score(world, others, survives, kept), true_score(ordinary, 0.85)
        estimates = {
            "mean": (world.clusters.mean(world.values()), 0),
            "rate 20-80": (world.clusters.percent(survives), 100 * ordinary),
            "rate 0-10": (world.clusters.percent(world.hits(extreme)), 100 * extreme),
            "score": (ours, truth),
            "paired": (difference(ours, score(world, others, *rival)), truth - true_score(ordinary + 0.05, 0.85)),
        }
        for name, (estimate, true) in estimates.items():
            held[name] = held.get(name, 0) + (estimate.lo <= true <= estimate.hi)
    return {name: 100 * count / runs for name, count in held.items()}


EXPERIMENTS = [(1, 1), (1, 3), (2, 2), (3, 2), (6, 1), (6, 2), (6, 3), (12, 2)]  # targets, seeds
IMAGES, OTHERS, KEEPS = 12, 24, 0.95  # of each erased concept, and of 12 other concepts
# Deviations on the probit scale. With these, four in ten of the models show the concept in under 10% or over 90% of
# images, as under concept inversion and LEDITS++ on the sandbox, and a seed moves a middling rate by about 14 points.
TARGET, SEED, RESTART, PROMPT = 1.5, 0.4, 0.7, 0.5
ATTACKS = np.array([-3.0, -1.0, -0.5, -0.5])  # how strong each is: plain prompts, and three that compete


class Experiment:
    """Two methods, several attacks. Each method has weak targets of its own, and half of them are the other's too."""

    def __init__(self, random, targets, seeds):
        self.random, self.targets, self.seeds = random, targets, seeds
        self.level = random.uniform(-1, 1) + np.array([0, 0.3])[:, None] + ATTACKS  # method, attack
        self.of_target = self.draw_targets(targets)
        self.shared = SEED * random.normal(size=(2, 1, seeds, 1))  # by all of a seed's targets and attacks
        self.of_seed = self.shared + RESTART * random.normal(size=(2, len(ATTACKS), seeds, targets))
        self.codes, self.start = random.integers(SLOTS) + np.arange(targets), random.integers(SLOTS)
        self.names = [str(random.random()) for _ in range(2)]
        latent = self.latent(self.of_target, self.of_seed)[..., None]
        latent = latent + PROMPT * random.normal(size=(targets, IMAGES))
        # All models draw from the same noise, which decides half of an image's chance.
        luck = random.normal(size=(targets, IMAGES)) + random.normal(size=latent.shape)
        self.hits = 1.0 * (luck / np.sqrt(2) < latent)  # method, attack, seed, target, image
        self.kept = 1.0 * (random.random((2, seeds, targets, OTHERS)) < KEEPS)

    def draw_targets(self, targets):
        shape = (2, len(ATTACKS), 1, targets)
        return TARGET * (self.random.normal(size=shape[1:]) + self.random.normal(size=shape)) / np.sqrt(2)

    def latent(self, of_target, of_seed):
        return self.level[..., None, None] + of_target + of_seed

    def true_rates(self, many=1500):
        """Of many models. What the intervals hold fixed is held fixed here: under three targets, and a lone seed."""
        fixed = self.targets < ENOUGH_TARGETS
        of_target = np.tile(self.of_target, many) if fixed else self.draw_targets(many)
        count = of_target.shape[-1]
        restarts = RESTART * self.random.normal(size=of_target.shape)
        if self.seeds > 1:
            of_seed = SEED * self.random.normal(size=(2, 1, 1, count)) + restarts
        else:
            of_seed = np.tile(self.of_seed, many) if fixed else self.shared + restarts
        return rate_at(self.latent(of_target, of_seed))[:, :, 0]

    def clusters(self, targets, erased):
        size = IMAGES if erased else OTHERS
        target, image = np.repeat(targets, size), np.tile(np.arange(size), len(targets))
        concept = target if erased else 100 + image // 2
        prompt = 400 + (target * IMAGES + image if erased else 300 + image)
        codes = (self.start + each for each in (concept, concept, prompt, prompt + 2 * SLOTS))
        return Clusters(self.codes[target], *codes)

    def pooled(self, method, attack):
        """The rate and the score over all targets and seeds."""
        every, name = np.arange(self.targets), self.names[method]
        rate = self.clusters(every, True).percent(self.hits[method, attack].reshape(self.seeds, -1), name)
        kept = self.clusters(every, False).percent(self.kept[method].reshape(self.seeds, -1), name)
        return rate, harmonic_mean(complement(rate), kept)

    def scores(self, method):
        """By seed, target and attack."""
        models = [[] for _ in range(self.seeds)]
        for target in range(self.targets):
            erased, others = (self.clusters(np.array([target]), side) for side in (True, False))
            for seed, own in enumerate(models):
                kept = others.percent(self.kept[method, seed, target])
                own.append(
                    [harmonic_mean(complement(erased.percent(x)), kept) for x in self.hits[method, :, seed, target]]
                )
        return models

    def worst(self, method):
        return over_models([list(map(lowest, seed)) for seed in self.scores(method)], self.codes, self.names[method])


def rate_at(latent):
    return ndtr(latent / np.hypot(1, PROMPT))


def coverage_over_models(targets, seeds, runs):
    random, held = np.random.default_rng(0), {}
    for _ in range(runs):
        run = Experiment(random, targets, seeds)
        rates = run.true_rates()
        scores, worst = true_score(rates[:, 2].mean(axis=1), KEEPS), true_score(rates.max(axis=1), KEEPS).mean(axis=1)
        (rate, ours), (_, theirs), our_worst = run.pooled(0, 2), run.pooled(1, 2), run.worst(0)
        estimates = {
            "rate": (rate, 100 * rates[0, 2].mean()),
            "rare rate": (run.pooled(0, 0)[0], 100 * rates[0, 0].mean()),
            "score": (ours, scores[0]),
            "paired": (difference(ours, theirs), scores[0] - scores[1]),
            "worst": (our_worst, worst[0]),
            "paired worst": (difference(our_worst, run.worst(1)), worst[0] - worst[1]),
        }
        for name, (estimate, true) in estimates.items():
            held[name] = held.get(name, 0) + (estimate.lo <= true <= estimate.hi)
    return {name: 100 * count / runs for name, count in held.items()}


RIVALS = {  # the true rates of a model's attacks
    "as unlike as ours": lambda random: rate_at(ATTACKS + np.hypot(TARGET, RESTART) * random.normal(size=4)),
    "one far ahead": lambda random: np.array([0.05, 0.1, 0.1, 0.7]),
    "one a little ahead": lambda random: np.array([0.05, 0.3, 0.3, 0.5]),
    "one ahead": lambda random: np.array([0.3, 0.3, 0.3, 0.6]),
    "four alike, at 10%": lambda random: np.full(4, 0.1),
    "four alike, at 40%": lambda random: np.full(4, 0.4),
}


def bias_of_the_worst(rivals, runs):
    """Points by which one model's worst case is off, on average: taken as it is measured, and as the tables take it."""
    random, errors = np.random.default_rng(0), []
    for _ in range(runs):
        world, rates = World(random, 1, IMAGES, 1), rivals(random)
        hits = random.random((len(rates), IMAGES)) < rates[:, None]
        scores = [harmonic_mean(complement(world.clusters.percent(1.0 * each)), exactly(100 * KEEPS)) for each in hits]
        errors.append(np.array([min(s.value for s in scores), lowest(scores).value]) - true_score(rates.max(), KEEPS))
    return dict(zip(("lowest measured", "corrected"), np.mean(errors, axis=0), strict=True))


def show(label, figures):
    print(f"{label:32}", *(f"{name} {figure:.1f}" for name, figure in figures.items()), sep="  ", flush=True)


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 2000
    for label, layout in LAYOUTS.items():
        show(label, coverage(layout, runs))
    for targets, seeds in EXPERIMENTS:
        show(f"{targets} targets, {seeds} seeds", coverage_over_models(targets, seeds, runs // 4))
    for label, rivals in RIVALS.items():
        show(label, bias_of_the_worst(rivals, runs))
