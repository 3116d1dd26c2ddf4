"""From a config to a model that is planned, placed and ready: data, model, transforms, plan, place, wrap, restore."""
