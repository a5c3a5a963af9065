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
LAPTOP = BOTH | {
    "model": "resnet18.a1_in1k",
    "image_size": 32,
    "rounds": 40,
    "clients_per_round": 10,
    "local_epochs": 1,
    "lr": 0.01,
    "batchnorm": "frozen",
    "guide_images": 32,
    "fedegg.steps": 3,  # a whole pass would shut the gate for many rounds
}

if __name__ == "__main__":
    recipe.main(__doc__, paper=PAPER, laptop=LAPTOP)
