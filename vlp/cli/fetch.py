"""`vlp fetch`: download what a run starts from, on a machine that has a network."""

import logging

from vlp.cli.settings import parse
from vlp.models.build import new_network
from vlp.pretrained.loading import locate
from vlp.pretrained.store import read_model
from vlp.recipes.pretrain import PretrainConfig

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    config = parse(PretrainConfig, "pretrain", "vlp fetch", arguments)
    if config.init:
        read_model(locate(config.init))
    else:
        new_network(config.model)
    log.info("The weights are at hand; nodes that share this cache can run with HF_HUB_OFFLINE=1")
