"""Supervised feature learning (SFL), after Ren et al. 2018.

The model holds the stages of the fit. `drusen.tasks.SFLTask` runs them, and solves for U and V.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d, pad

from drusen.errors import DrusenError, require
from drusen.models.base import Example, FitReport, Model
from drusen.models.components.kernel import KernelClassifier
from drusen.models.components.sampling import PixelSamples, sample_pixels
from drusen.ops import sfl
from drusen.ops.filters import compute_local_contrast, gaussian_blur

_LUMINANCE_WEIGHTS = (0.299, 0.587, 0.114)
_CONTEXT_CHANNELS = 4
# A neighbourhood whose coarse decisions are all below this is not refined. The margin ends at -1.
_REFINE_THRESHOLD = -0.7
_STRIP_HEIGHT = 128  # Image rows whose features are in memory at once.
# Positives and negatives that are sampled beyond `samples`, for mining and calibration.
_EXTRA_COUNTS = 4000, 50000


class SupervisedFeatures(Model):
    """Projects each pixel's patch S to `UᵀSV`, with U and V learned, and applies an RBF SVM.

    Args:
        channels: The content of a patch. The rows of red, green and blue are stacked.
        flatten: Use contrast against the local illumination, in place of intensity.
        context: Also stack four smoothed channels, which separate a plaque from the optic disc.
        patch: The patch size, odd.
        taper: The standard deviation of a Gaussian window over the patch; 0 for none.
        ranks: The column counts of U and of V.
        gamma: The weight of the supervised term.
        rounds: Iterations of the alternating eigen-decomposition.
        graph: `patch` joins nearest neighbours; `label` joins all pairs with the same label.
        neighbours: The k of the nearest-neighbour graphs.
        heat: An edge between different labels has weight `exp(-1 / heat)`.
        normalise: Divide the supervised term by the sum of its edge weights.
        repel: The weight of a term that separates each patch from its nearest of the other class.
        samples: The number of patches for the solver and the SVM.
        lesion_share: The fraction of them that are lesion.
        hard_negatives: Sample background by its contrast, and refit with mined false positives.
        svm_c: The SVM's C.
        svm_gamma: The RBF kernel's gamma, in units of 1 / (the features' total variance).
        whiten: How far to equalise the features' variances for the SVM, in [0, 1].
        smooth: The standard deviation of a Gaussian blur of the posterior; 0 for none.

    Attributes:
        patch_rows: The row count of a patch's stacked channels.
        class_counts: The positives and negatives among `samples`.
    """

    u: Tensor
    v: Tensor

    def __init__(
        self,
        channels: Literal["luminance", "green", "rgb"] = "luminance",
        flatten: bool = False,
        context: bool = False,
        patch: int = 15,
        taper: float = 0.0,
        ranks: Sequence[int] = (9, 5),
        gamma: float = 1.0,
        rounds: int = 6,
        graph: Literal["patch", "label"] = "patch",
        neighbours: int = 10,
        heat: float = 0.25,
        normalise: bool = True,
        repel: float = 0.0,
        samples: int = 6000,
        lesion_share: float = 0.5,
        hard_negatives: bool = False,
        svm_c: float = 10.0,
        svm_gamma: float = 1.0,
        whiten: float = 0.0,
        smooth: float = 0.0,
    ) -> None:
        super().__init__()
        self.channels, self.flatten, self.context = channels, flatten, context
        self.patch, self.taper = patch, taper
        self.ranks, self.gamma, self.rounds = ranks, gamma, rounds
        self.graph, self.neighbours, self.heat = graph, neighbours, heat
        self.normalise, self.repel = normalise, repel
        self.lesion_share, self.hard_negatives = lesion_share, hard_negatives
        self.svm_c, self.svm_gamma, self.whiten = svm_c, svm_gamma, whiten
        self.smooth = smooth
        self.patch_rows = patch * ((3 if channels == "rgb" else 1) + _CONTEXT_CHANNELS * context)
        self.class_counts = round(samples * lesion_share), round(samples * (1 - lesion_share))
        self._validate_arguments()
        self.register_buffer("u", torch.empty(0))
        self.register_buffer("v", torch.empty(0))
        self.classifier = KernelClassifier()

    def probability(self, image: Tensor, fov_mask: Tensor) -> Tensor:
        posterior: Tensor = self.classifier.platt(self.compute_decision(image, fov_mask)) * fov_mask
        if self.smooth > 0:
            posterior = gaussian_blur(posterior[None, None], self.smooth)[0, 0]
        return posterior

    def fit(self, examples: Sequence[Example], rng: np.random.Generator) -> FitReport:
        """Raise: `SFLTask` runs the stages of this model's fit, and owns the eigen-solve."""
        raise DrusenError("sfl is fitted by drusen.tasks.SFLTask")

    def compute_decision(self, image: Tensor, fov_mask: Tensor) -> Tensor:
        """Compute the SVM's decision `(H, W)`, exactly wherever it could be positive."""
        channels = self.compute_channels(image)
        strips = []
        for top in range(0, len(fov_mask), _STRIP_HEIGHT):
            strip = channels[:, :, top : top + _STRIP_HEIGHT + self.patch - 1]
            features = sfl.project_image(strip, self.u, self.v)[0]
            strips.append(
                self._classify_coarse_to_fine(features, fov_mask[top : top + _STRIP_HEIGHT])
            )
        return torch.cat(strips)

    def compute_channels(self, image: Tensor) -> Tensor:
        """Compute the channels that patches are extracted from, padded by half a patch."""
        channels = image
        if self.flatten:  # tanh keeps the brightest lesions near the support vectors.
            channels = torch.tanh(2 * compute_local_contrast(image, cell_size=20))
        context = [_compute_context(image, channels)] if self.context else []
        if self.channels != "rgb":
            weights = _LUMINANCE_WEIGHTS if self.channels == "luminance" else (0, 1, 0)
            channels = (channels * image.new_tensor(weights)[:, None, None]).sum(1, keepdim=True)
        channels = torch.cat([channels.contiguous(), *context], dim=1)
        return pad(channels, (self.patch // 2,) * 4, mode="replicate")

    def extract_patches(self, example: Example, y: Tensor, x: Tensor) -> Tensor:
        """Extract the patches `(n, patch_rows, patch)` that are centred on the given pixels."""
        channels = self.compute_channels(example.image)[0]
        windows = channels.unfold(1, self.patch, 1).unfold(2, self.patch, 1)
        return windows.permute(1, 2, 0, 3, 4)[y, x].flatten(1, 2)

    def sample_patches(self, examples: Sequence[Example], rng: np.random.Generator) -> PixelSamples:
        """Sample a pool of patches for fitting, hard negative mining and calibration."""
        return sample_pixels(
            examples,
            self.extract_patches,
            self.class_counts[0] + _EXTRA_COUNTS[0],
            self.class_counts[1] + _EXTRA_COUNTS[1],
            rng,
            bright_fraction=0.3 if self.hard_negatives else 0.0,
        )

    def compute_moments(self, samples: PixelSamples) -> tuple[Tensor, Tensor]:
        """Compute the tapered patches' data and graph moments, for `solve_projections`."""
        labels = samples.label
        row_taper, column_taper = self._compute_taper(labels.device)
        patches = samples.features * (row_taper[:, None] * column_taper)
        minority_count = int(min(labels.sum(), (~labels).sum()))
        require(
            minority_count > self.neighbours,
            f"model.neighbours={self.neighbours} needs more patches of each class, "
            f"got {minority_count}",
        )
        graphs, factors = [], []
        if self.graph == "patch":
            graphs.append(sfl.build_neighbour_graph(patches, labels, self.neighbours, self.heat))
            factors.append(1.0)
        if self.repel:
            graphs.append(sfl.build_between_class_graph(patches, labels, self.neighbours))
            factors.append(-self.repel)
        data_moment, *graph_moments = sfl.compute_moments(patches, graphs)
        terms = [
            (factor * moment, float(graph.weights.sum()))
            for factor, moment, graph in zip(factors, graph_moments, graphs, strict=True)
        ]
        if self.graph == "label":
            terms.append(sfl.compute_label_moment(patches, labels))
        scaled = [moment / weight_sum if self.normalise else moment for moment, weight_sum in terms]
        return data_moment, torch.stack(scaled).sum(0)

    def set_projections(self, projections: sfl.Projections, index: int = 0) -> None:
        """Take U and V from one member of the solver's batch, and fold the taper into them."""
        row_taper, column_taper = self._compute_taper(projections.u.device)
        u_rank, v_rank = projections.ranks[index].tolist()
        self.u = (projections.u[index, :, :u_rank] * row_taper[:, None]).float()
        self.v = (projections.v[index, :, :v_rank] * column_taper[:, None]).float()

    def project_patches(self, patches: Tensor) -> Tensor:
        """Compute the SVM's features of patches `(n, patch_rows, patch)`."""
        return sfl.project_patches(patches, self.u, self.v)

    def fit_svm(self, features: Tensor, labels: Tensor) -> None:
        """Fit the SVM to projected patches, without calibrating it."""
        self.classifier.fit_svm(features, labels, self.svm_c, self.svm_gamma, self.whiten)

    def mine_hard_negatives(self, pool: PixelSamples, indices: Tensor) -> Tensor:
        """Fit the SVM to `indices`, and return them with its false positives swapped in."""
        features = self.project_patches(pool.features)
        self.fit_svm(features[indices], pool.label[indices])
        return pool.swap_in_hard_negatives(indices, self.classifier.compute_decision(features))

    def fit_classifier(self, pool: PixelSamples, indices: Tensor) -> None:
        """Fit the SVM to `indices`, and calibrate it on the whole pool."""
        features = self.project_patches(pool.features)
        self.fit_svm(features[indices], pool.label[indices])
        self.classifier.calibrate(pool._replace(features=features), indices)

    def compute_filters(self) -> Tensor:
        """Compute the separable filters of U and V, as `(N, 1, patch_rows, patch)`."""
        return torch.einsum("rm,cn->mnrc", self.u, self.v).flatten(0, 1)[:, None]

    def _validate_arguments(self) -> None:
        patch, ranks = self.patch, list(self.ranks)
        require(
            patch % 2 and 1 <= patch <= 45, f"model.patch must be odd and in [1, 45], got {patch}"
        )
        require(
            len(ranks) == 2 and 1 <= ranks[0] <= self.patch_rows and 1 <= ranks[1] <= patch,
            f"model.ranks must be two numbers, in [1, {self.patch_rows}] and [1, {patch}] for "
            f"model.patch={patch}, got {ranks}",
        )
        for name in "rounds", "neighbours", "heat", "svm_c", "svm_gamma":
            value = getattr(self, name)
            require(value > 0, f"model.{name} must be positive, got {value}")
        require(
            0 < self.lesion_share < 1,
            f"model.lesion_share must be in (0, 1), got {self.lesion_share}",
        )
        require(
            self.graph == "patch" or self.repel or not self.normalise or self.gamma < 0.5,
            "model.graph=label needs model.gamma under 0.5, or the supervised term exceeds the "
            f"patches' variance; got {self.gamma}",
        )
        require(
            min(self.class_counts) > self.neighbours,
            f"model.samples and model.lesion_share give {min(self.class_counts)} patches of one "
            f"class, and model.neighbours={self.neighbours} needs more",
        )

    def _compute_taper(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Compute the Gaussian window's factors for a patch's rows and for its columns."""
        offsets = torch.arange(self.patch, device=device) - self.patch // 2
        taper = torch.exp(-((offsets / (self.taper or torch.inf)) ** 2) / 2)
        return taper.repeat(self.patch_rows // self.patch), taper

    def _classify_coarse_to_fine(self, features: Tensor, fov_mask: Tensor) -> Tensor:
        """Compute the decision of features `(H, W, F)`.

        Adjacent patches overlap almost entirely, so every second row and column is classified
        first. The other pixels are classified only near a decision above `_REFINE_THRESHOLD`.
        """
        height, width = fov_mask.shape
        coarse_mask = fov_mask[::2, ::2]
        coarse = features.new_zeros(coarse_mask.shape)  # 0 outside, so that the border is refined.
        coarse[coarse_mask] = self.classifier.compute_decision(features[::2, ::2][coarse_mask])
        stacked = torch.stack([coarse, max_pool2d(coarse[None], 3, 1, 1)[0]])
        upsampled: Tensor = interpolate(stacked[None], scale_factor=2)[0, :, :height, :width]
        decision, local_maximum = upsampled[0], upsampled[1]
        refine_mask = fov_mask & (local_maximum > _REFINE_THRESHOLD)
        refine_mask[::2, ::2] = False
        decision[refine_mask] = self.classifier.compute_decision(features[refine_mask])
        return decision


def _compute_context(image: Tensor, channels: Tensor) -> Tensor:
    """Average green, green and blue contrast, and a vessel response over an optic disc's width."""
    green = channels[:, 1:2]
    vessels = 3 * (gaussian_blur(green, 3) - green).clamp(min=0)
    stacked = torch.cat([2 * image[:, 1:2], channels[:, 1:], vessels], dim=1)
    coarse = avg_pool2d(stacked, 4, ceil_mode=True)
    smoothed: Tensor = interpolate(gaussian_blur(coarse, 3.5), scale_factor=4, mode="bilinear")
    return smoothed[..., : image.shape[2], : image.shape[3]].contiguous()
