"""From a config to an engine, in stages: context, model, plan, placement, optimizers."""
