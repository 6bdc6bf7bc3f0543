import pytest
import torch
from support import LITE
from training_support import CPU, create_dataset, create_targets, create_train_step, read_training_records

from unitbox.metadata import BUNDLED_CHECKPOINT
from unitbox.networks import Lite, Vgg16
from unitbox.networks.devices import as_input
from unitbox.nn.checkpoints import load_checkpoint
from unitbox.nn.criterion import compute_loss_sums
from unitbox.training import muon, schedule
from unitbox.training.data.replay import ReplayBuffer
from unitbox.training.data.samples import MicroBatch
from unitbox.training.distillation import Teacher, compute_feature_loss
from unitbox.training.recipe import Recipe, load_recipe


@pytest.fixture
def records(own_labels):
    return read_training_records(own_labels)


@pytest.mark.parametrize("name", ["paper", "finetune"])
def test_accumulation_matches_whole_batch_gradients(records, name):
    gradients = []
    for micro_batch in (3, 2):
        fields = {"batch_size": 3, "micro_batch": micro_batch, "freeze_batch_norm": True, "mixed_precision": False}
        recipe = load_recipe(name, fields)
        torch.manual_seed(0)
        train_step = create_train_step(Lite(), recipe)
        train_step.accumulate_gradients(create_dataset(records, recipe, LITE)[0])
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in train_step.network.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[0].norm()


@pytest.mark.parametrize(("create_network", "name"), [(lambda: Lite(focus=True), "lite"), (Vgg16, "paper")])
def test_step_does_not_synchronise_with_device(create_network, name):
    # Meta tensors have no values, so any operation that would wait for a GPU raises an error.
    network, recipe = create_network(), load_recipe(name, {"optimizer": "sgd", "clip_norm": None})
    targets = create_targets([8, 8, 40, 40], stride=network.stride, focus=network.has_focus)
    batch = MicroBatch(torch.zeros(1, 64, 64, 3, dtype=torch.uint8), targets)
    losses = create_train_step(network, recipe, torch.device("meta")).run([batch, batch], 1e-3, 0)
    assert losses["box"].is_meta and ("focus" in losses) == network.has_focus


def test_replay_buffer_keeps_targets_and_teacher_outputs_with_crops(records):
    recipe = load_recipe("finetune", {"batch_size": 6, "echo_factor": 3, "crop_size": 96, "mixed_precision": False})
    teacher = Teacher("bundled", recipe, CPU)
    network, metadata = load_checkpoint(BUNDLED_CHECKPOINT)
    dataset, replay_buffer = create_dataset(records, recipe, metadata), ReplayBuffer(3, 400, seed=0)
    losses_by_pixels, echoed_keys = {}, set()

    def compute_losses(batch):
        outputs = network(as_input(batch.pixels, CPU))
        return torch.stack([*compute_loss_sums(outputs, batch.targets, recipe, batch.teacher_outputs.scores).values()])

    for step in range(8):
        (batch,) = dataset[step]
        batch = batch._replace(teacher_outputs=teacher.compute_outputs(batch.pixels))
        losses_by_pixels[batch.pixels.numpy().tobytes()] = compute_losses(batch)
        extended = replay_buffer.extend_batch(batch)
        keys = [pixels.numpy().tobytes() for pixels in extended.pixels.split(2)]
        assert len(keys) == 3 and torch.equal(extended.pixels[:2], batch.pixels)
        expected = sum(losses_by_pixels[key] for key in keys)
        torch.testing.assert_close(compute_losses(extended), expected, rtol=1e-3, atol=1e-4)
        echoed_keys.update(keys[1:])
    assert len(losses_by_pixels) == 8 and len(echoed_keys) > 3


def test_feature_loss_equals_least_squares_residual():
    torch.manual_seed(0)
    student = torch.randn(4, 6, 12, 12, requires_grad=True)
    teacher = torch.cat([student.detach()[:, :3].flip(1) * 5 + 2, torch.randn(4, 3, 12, 12)], dim=1)
    inputs, targets = (features.movedim(1, -1).flatten(0, 2) for features in (student, teacher))
    inputs, targets = inputs - inputs.mean(0), (targets - targets.mean(0)) / targets.std(0, correction=0)
    expected = (inputs @ torch.linalg.pinv(inputs) @ targets - targets).square().mean()
    loss = compute_feature_loss(student, teacher)
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4) == pytest.approx(0.5, abs=0.02)
    gradients = (torch.autograd.grad(value, student)[0] for value in (loss, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-5)


def test_distillation_reduces_feature_loss(records):
    fields = {"batch_size": 8, "crop_size": 128, "freeze_batch_norm": False, "optimizer": "muon"}
    recipe = load_recipe("finetune", {**fields, "teacher": "bundled", "mixed_precision": False})
    torch.manual_seed(0)
    train_step, batch = create_train_step(Lite(), recipe), create_dataset(records, recipe)[0]
    first, *_, last = (train_step.run(batch, 3e-3, step)["context"] for step in range(15))
    assert last < 0.6 * first


def test_muon_equalises_singular_values_and_skips_dead_channels():
    kernel = torch.zeros(16, 32, 1, 1)
    kernel.grad = torch.randn(kernel.shape, generator=torch.Generator().manual_seed(0))
    kernel.grad[0] *= 1e-20
    muon.Muon([kernel], 1.0, 0.0).step()
    singular_values = torch.linalg.svdvals(kernel[1:].flatten(1))
    assert singular_values.max() < 2 * singular_values.min()
    assert not kernel[0].any()


def test_muon_gram_iteration_matches_direct_iteration(monkeypatch):
    matrices = torch.randn(2, 24, 200, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -3, 24)[:, None]
    gram_result = muon._orthogonalise(matrices)
    monkeypatch.setattr(muon, "_MIN_GRAM_ASPECT_RATIO", 99)
    torch.testing.assert_close(gram_result, muon._orthogonalise(matrices), rtol=0, atol=1e-3)


def test_schedule_fits_time_budget(monkeypatch):
    recipe, state = Recipe(minutes=2, warmup=0.1, lr_decay_fraction=0.5), schedule.TrainingState(validation_seconds=4)
    now = 10.0
    monkeypatch.setattr(schedule.time, "monotonic", lambda: now)
    budget, learning_rates = schedule.TimeBudget(recipe, start_time=0.0), []
    while state.progress < 1:
        learning_rates.append(schedule.compute_learning_rate(recipe, state))
        now += 4.5 if state.step % 50 == 49 else 0.5
        state.progress = budget.compute_progress(state, 0.5)
        state.step += 1
    assert 105 < now < 120 - 4
    assert learning_rates[0] < 1e-4 and max(learning_rates) == 1e-3 and learning_rates[-1] < 5e-5
