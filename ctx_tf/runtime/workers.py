"""This process's role among the workers that TF_CONFIG lists."""

import json
import os

from ctx_tf.utils.errors import UserError


def is_chief() -> bool:
    if not (config := read_tf_config()):
        return True
    leader = "chief" if "chief" in config["cluster"] else "worker"
    return (config["task"]["type"], int(config["task"]["index"])) == (leader, 0)


def read_tf_config() -> dict:
    """Returns the parsed variable, or an empty dictionary outside a cluster."""
    text = os.environ.get("TF_CONFIG") or "{}"
    try:
        config = json.loads(text)
        if config:
            cluster, task = config["cluster"], config["task"]
            if not set(cluster) <= {"chief", "worker"}:
                raise ValueError("only chief and worker tasks are supported")
            if not 0 <= int(task["index"]) < len(cluster[task["type"]]):
                raise ValueError("its task is not in its cluster")
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"TF_CONFIG does not describe a worker of a cluster: {error}") from error
    return config
