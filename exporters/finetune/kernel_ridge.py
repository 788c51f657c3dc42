"""Nyström kernel ridge regression from image embeddings to retrieval vectors, solved in closed form."""

import torch
from torch import Tensor, nn

from agent.model.calibration import Calibration
from agent.model.head import QUERIES
from agent.model.image_encoder import GLOBAL_VIEW, HAND_VIEW
from agent.model.scene_scores import compute_in_domain_weight

MAX_LANDMARKS = 2048
# A frame is weak evidence for the adjacent actions, so those queries are regularized more.
_RIDGE_PENALTIES = {"current": 0.3, "next": 3.0, "previous": 3.0, "scene": 1.0}
_JITTER = 1e-3


class KernelRidgeRegressor(nn.Module):
    """Maps embeddings (N, 2, visual_dim) to (N, queries, sentence_dim) by an RBF kernel on the `landmarks`."""

    def __init__(self, landmarks: Tensor, sentence_dim: int, calibration: Calibration) -> None:
        super().__init__()
        self._calibration = calibration
        self.global_landmarks = nn.Buffer(landmarks[:, GLOBAL_VIEW].clone())
        self.feature_mean = nn.Buffer(self._concatenate_views(landmarks).mean(0))
        self.landmarks = nn.Buffer(self._compute_features(landmarks))
        self.coefficients = nn.Buffer(torch.zeros(len(landmarks), len(QUERIES) * sentence_dim))

    def forward(self, embeddings: Tensor) -> Tensor:
        kernel = self._compute_kernel(self._compute_features(embeddings))
        return torch.unflatten(kernel @ self.coefficients, 1, (len(QUERIES), -1))

    def compute_in_domain_weights(self, embeddings: Tensor) -> Tensor:
        nearest_cosines = (embeddings[:, GLOBAL_VIEW] @ self.global_landmarks.T).amax(1)
        weights: Tensor = compute_in_domain_weight(nearest_cosines, self._calibration.in_domain)
        return weights

    def fit(self, embeddings: Tensor, targets: Tensor, sample_weights: Tensor, folds: Tensor) -> Tensor:
        """Fit `targets` (N, queries, sentence_dim), and return out-of-fold predictions of the same shape.

        These have the error of predictions on unseen data, so a model stacked on them stays calibrated.
        """
        kernel, targets = self._compute_kernel(self._compute_features(embeddings)), targets.flatten(1)
        masks = [folds == fold for fold in folds.unique()]
        fold_grams, fold_moments = [], []
        for mask in masks:
            weighted_kernel = kernel[mask].double().T * sample_weights[mask]
            fold_grams.append(weighted_kernel @ kernel[mask].double())
            fold_moments.append(weighted_kernel @ targets[mask].double())
        gram, moments = torch.stack(fold_grams).sum(0), torch.stack(fold_moments).sum(0)
        regularizer = self._compute_kernel(self.landmarks).double() + _JITTER * torch.eye(len(self.landmarks))
        self.coefficients.copy_(_solve_ridge(gram, moments, regularizer))
        predictions = torch.empty_like(targets)
        for mask, fold_gram, fold_moment in zip(masks, fold_grams, fold_moments, strict=True):
            predictions[mask] = kernel[mask] @ _solve_ridge(gram - fold_gram, moments - fold_moment, regularizer)
        return predictions.reshape(len(embeddings), len(QUERIES), -1)

    def _concatenate_views(self, embeddings: Tensor) -> Tensor:
        global_views = self._calibration.training.kernel_global_view_weight * embeddings[:, GLOBAL_VIEW]
        return torch.cat([global_views, embeddings[:, HAND_VIEW]], 1)

    def _compute_features(self, embeddings: Tensor) -> Tensor:
        return nn.functional.normalize(self._concatenate_views(embeddings) - self.feature_mean, dim=1)

    def _compute_kernel(self, features: Tensor) -> Tensor:
        return (self._calibration.training.kernel_gamma * (features @ self.landmarks.T - 1)).exp()


def _solve_ridge(gram: Tensor, moments: Tensor, regularizer: Tensor) -> Tensor:
    factors = {alpha: torch.linalg.cholesky(gram + alpha * regularizer) for alpha in set(_RIDGE_PENALTIES.values())}
    blocks = zip(QUERIES, moments.chunk(len(QUERIES), 1), strict=True)
    solutions = [torch.cholesky_solve(block, factors[_RIDGE_PENALTIES[query]]) for query, block in blocks]
    return torch.cat(solutions, 1).float()


def whiten_embeddings(embeddings: Tensor, probabilities: Tensor, power: float) -> Tensor:
    """Center `embeddings` (N, D) and multiply by their covariance to the `-power`: 0.5 is ZCA, 1 is least squares."""
    centered = embeddings - probabilities @ embeddings
    eigenvalues, eigenvectors = torch.linalg.eigh(centered.T @ (probabilities[:, None] * centered))
    return torch.matmul(centered @ (eigenvectors * (eigenvalues.clamp(min=0) + _JITTER) ** -power), eigenvectors.T)
