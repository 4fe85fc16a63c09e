import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate

from drusen.errors import DrusenError
from drusen.models import registry
from drusen.models.base import as_model
from drusen.models.checkpoint import load_checkpoint
from drusen.models.components.encoders import ResNet18Encoder, build_encoder
from drusen.models.components.fusion import fuse_batch_norms
from drusen.models.components.gate import compute_image_logit, compute_joint_logit
from drusen.models.drw import DeepRandomWalk
from drusen.models.drw_paper import PaperRandomWalk
from drusen.models.smp import SMPNetwork
from drusen.models.unet import UNet
from tests.support import ROOT
from tests.training_support import shrink_drw_paper


class PoolingModule(nn.Module):
    """A user's module that needs multiples of 16, calls `view`, and returns `(B, h, w)`."""

    def __init__(self, width=4):
        super().__init__()
        self.encoder = nn.Conv2d(3, width, 16, stride=16)
        self.head = nn.Conv2d(3 + width, 1, 1)

    def forward(self, image):
        coarse = self.encoder(image)
        coarse = coarse - coarse.view(len(image), -1).mean()
        return self.head(torch.cat([image, interpolate(coarse, scale_factor=16)], dim=1))[:, 0]


def get_untrained_parameters(model, *inputs):
    model(*inputs).square().mean().backward()
    return [name for name, p in model.named_parameters() if p.grad is None or not p.grad.any()]


@pytest.mark.parametrize("stage_count", [1, 2, 3, 4])
def test_receptive_radius_bounds_the_receptive_field(stage_count):
    torch.manual_seed(0)
    model = DeepRandomWalk([8] * stage_count, alpha=0).eval()
    start, stop = 320, 320 + model.output_stride
    image = torch.rand(1, 3, 32, 704, requires_grad=True)
    model(image)[..., start:stop].sum().backward()
    columns = image.grad.abs().sum((0, 1, 2)).nonzero()
    # One more pixel is reserved for the affinities, which read a neighbour's features.
    assert start - model.receptive_radius <= columns.min()
    assert columns.max() + 1 < stop + model.receptive_radius


@pytest.mark.parametrize("name", ["drw", "unet", "drw_labels"])
def test_tiled_inference_equals_whole_image_inference(name):
    torch.manual_seed(0)
    model, _ = load_checkpoint(Path(__file__).with_name("stored") / f"{name}.ckpt")
    image = interpolate(torch.rand(1, 3, 20, 25), scale_factor=11)
    fov_mask = torch.ones(image.shape[2:], dtype=torch.bool)
    with torch.no_grad():
        whole = model.probability(image, fov_mask)
        model.tile_size = 64
        assert (model.probability(image, fov_mask) - whole).abs().max() < 1e-4
    assert whole.max() - whole.min() > 0.5


@pytest.mark.parametrize("model_class", [DeepRandomWalk, UNet, PaperRandomWalk])
@shrink_drw_paper()
def test_every_parameter_gets_a_gradient(model_class):
    torch.manual_seed(0)
    inputs = [torch.rand(2, 3, 64, 64)]
    if model_class is PaperRandomWalk:
        inputs.append(torch.randn(2, 1, 64, 64))  # The seed logits.
    assert get_untrained_parameters(model_class(), *inputs) == []


def test_drw_training_reads_no_tensor_back_to_the_host():
    """A meta tensor has no data, so any read or data-dependent shape raises."""
    model = DeepRandomWalk().to("meta").train()
    model(torch.empty(2, 3, 64, 64, device="meta")).mean().backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


def test_paper_network_has_the_papers_layers():
    with torch.device("meta"):
        model = PaperRandomWalk()
    parts = model.semantic.features, model.semantic.decoder, model.low_level
    assert [sum(isinstance(m, nn.Conv2d) for m in part.modules()) for part in parts] == [13, 13, 3]
    assert sum(p.numel() for p in parts[0].parameters()) == 14_714_688  # VGG16's convolutions.


@shrink_drw_paper()
def test_paper_network_learns_edge_weights_that_improve_its_seed():
    """Stripes of one row are erased by uniform smoothing, and denoised by learned edge weights."""
    torch.manual_seed(0)
    model = PaperRandomWalk(window=32)
    model.semantic.requires_grad_(False)
    target = (torch.rand(2, 1, 32, 1) < 0.5).float().expand(2, 1, 32, 32)
    image = (0.3 + 0.3 * target).expand(2, 3, 32, 32)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
    losses = []
    for _ in range(6):
        seed = 4 * (2 * target - 1 + torch.randn(target.shape))
        loss = binary_cross_entropy_with_logits(model(image, seed), target)
        losses.append(loss.item())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert losses[-1] < 0.7 * min(losses[0], binary_cross_entropy_with_logits(seed, target))


def test_default_encoder_equals_torchvision_and_can_be_pickled(tmp_path):
    reference = torchvision.models.resnet18().eval()
    save_file(reference.state_dict(), tmp_path / "model.safetensors")
    encoder = ResNet18Encoder(stage_count=2)
    encoder.load_pretrained(str(tmp_path / "model.safetensors"))
    encoder = pickle.loads(pickle.dumps(encoder)).eval()
    image = torch.rand(1, 3, 32, 32)
    expected = nn.Sequential(*list(reference.children())[:6])(image)
    torch.testing.assert_close(encoder(image)[-1], expected)
    with shrink_drw_paper(), pytest.raises(DrusenError, match="does not hold the weights of VGG16"):
        PaperRandomWalk().load_pretrained(str(tmp_path / "model.safetensors"))


def test_default_encoder_imports_neither_dynamo_nor_timm():
    code = (
        "import sys, torch; from drusen.models.drw import DeepRandomWalk\n"
        "DeepRandomWalk()(torch.rand(1, 3, 32, 32))\n"
        "print(sorted({'torch._dynamo', 'torchvision', 'timm'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "[]\n"


@pytest.mark.parametrize("encoder", ["resnet10t", "mobilenetv3_small_050", "convnext_atto"])
def test_timm_encoder_trains_and_loads_pretrained_weights(encoder, tmp_path):
    torch.manual_seed(0)
    source = timm.create_model(encoder).eval()
    for parameter in source.parameters():  # Zero-initialised ones would block the gradient.
        nn.init.normal_(parameter, std=0.2)
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    model = DeepRandomWalk([8, 8], encoder=encoder)
    model.load_pretrained(str(tmp_path / "model.safetensors"))

    image = torch.rand(2, 3, 32, 48)
    feature_maps = source.forward_intermediates(image, intermediates_only=True)
    (expected,) = (maps for maps in feature_maps if maps.shape[2:] == (4, 6))
    torch.testing.assert_close(model.eval().semantic.encoder(image)[-1], expected)
    model.train()(image).mean().backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == []


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        ("resnet19", r"timm\.list_models\(\), got resnet19"),
        ("local-dir:resnet18", r"timm\.list_models"),
        ("test_vit", r"strides \[4, 8\]"),
        ("swin_tiny_patch4_window7_224", "fully convolutional"),
    ],
)
def test_unsuitable_encoder_is_rejected(encoder, message):
    with pytest.raises(DrusenError, match=message):
        build_encoder(encoder, stage_count=2)


@pytest.mark.parametrize(
    ("source", "message"),
    [(True, "could not download"), ("absent", "no file"), (__file__, "not a safetensors file")],
)
@pytest.mark.parametrize("encoder", ["resnet18", "resnet10t"])
def test_unavailable_pretrained_weights_are_reported(encoder, source, message):
    with pytest.raises(DrusenError, match=message):
        build_encoder(encoder, stage_count=1).load_pretrained(source)


@pytest.mark.parametrize("architecture", ["Unet", "FPN", "DeepLabV3Plus"])
def test_smp_predicts_any_size_from_pretrained_weights(architecture, tmp_path):
    source = timm.create_model("resnet10t")
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    model = SMPNetwork(architecture, "resnet10t").eval()
    model.load_pretrained(str(tmp_path / "model.safetensors"))
    assert torch.equal(
        model.network.encoder.model.layer4[0].conv1.weight, source.layer4[0].conv1.weight
    )
    with torch.no_grad():
        assert model.probability(torch.rand(1, 3, 37, 70), None).shape == (37, 70)


def test_unknown_smp_architecture_is_rejected():
    with pytest.raises(DrusenError, match=r"model\.architecture must be one of .*FPN.*got FNP"):
        SMPNetwork("FNP")


def test_plain_module_needs_no_attribute(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    registry.register("pooling", PoolingModule)
    model, arguments = registry.build_model("pooling", {})
    assert registry.describe_model(model) == ("pooling", arguments) == ("pooling", {"width": 4})
    image = torch.rand(1, 3, 37, 70).contiguous(memory_format=torch.channels_last)
    assert model.predict(image, None).probability.shape == (37, 70)


def test_torchvision_segmentation_model_is_accepted():
    module = torchvision.models.segmentation.lraspp_mobilenet_v3_large(
        weights_backbone=None, num_classes=1
    )
    assert as_model(module)(torch.rand(2, 3, 32, 32)).shape == (2, 1, 32, 32)


def test_module_with_the_wrong_output_shape_is_rejected():
    with pytest.raises(DrusenError, match=r"\(1, 1, 8, 8\), got \(1, 2, 8, 8\)"):
        as_model(nn.Conv2d(3, 2, 1))(torch.rand(1, 3, 8, 8))


def test_gate_logits_equal_their_definitions():
    a, b = 6 * torch.randn(2, 3, 8, 9, generator=torch.Generator().manual_seed(0)).double()
    p, q = a.sigmoid(), b.sigmoid()
    torch.testing.assert_close(compute_joint_logit(a, b).sigmoid(), p * q)
    expected = ((p**2 * q / (1 - q)).sum((1, 2)) / 20).log()
    torch.testing.assert_close(compute_image_logit(a, b), expected)


def test_fused_batch_norms_give_the_same_output():
    torch.manual_seed(0)
    model = DeepRandomWalk(widths=[8, 8])
    image = torch.rand(2, 3, 32, 32)
    model(image)  # Moves the running statistics from their initial values.
    fused = fuse_batch_norms(model.eval())
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in fused.modules())
    torch.testing.assert_close(fused(image), model(image), atol=1e-4, rtol=1e-4)
