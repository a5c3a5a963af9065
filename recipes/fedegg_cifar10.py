"""FedEGG on CIFAR-10, guided by 20 classes of Tiny-ImageNet. For the baseline, add --method fedavg."""

from fl_lightning import recipe

BOTH = {
    "method": "fedegg",
    "dataset": "cifar10",
    "clients": 100,
    "alpha": 0.1,
    "batch_size": 32,
    "weighting": "uniform",  # the paper's Eq. 5
}
PAPER = BOTH | {
    "model": "resnet18.tv_in1k",
    "image_size": 224,
    "rounds": 300,
    "clients_per_round": 20,
    "local_epochs": 5,
    "lr": 0.01,
    "lr_milestones": (33, 66, 100),
    "batchnorm": "average",
    "guide_images": None,
}
# Chosen on held-out training data. All but the guiding goes to --method fedavg too.
LAPTOP = BOTH | {
    "model": "resnet18.tv_in1k",
    "image_size": 32,
    "extra_methods": "afl+refit",  # a closed-form head before the rounds, and another after them
    "refit.classifier": "lda",
    "rounds": 40,
    "clients_per_round": 4,
    "local_steps": 8,
    "batch_size": 16,
    "lr": 0.003,
    "lr_decay": 0.96,
    "batchnorm": "frozen",
    "eval_every": 5,
    "guide_images": 250,
    "fedegg.steps": 8,
    "fedegg.batch_size": 32,
    "fedegg.client_samples": 16,
    "fedegg.guiding_samples": 128,
}

if __name__ == "__main__":
    recipe.main(__doc__, paper=PAPER, laptop=LAPTOP)
