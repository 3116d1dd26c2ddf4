"""The plain PyTorch loop that a job must equal. It uses nothing of trainkit."""

import torch
from row_optimizers import REFERENCES

from soak import user
from soak.jobs import FILES, OPTIMIZERS

TABLES_LR = 0.05


class Plain:
    def __init__(self, job):
        self.job, self.model = job, None
        self.set_by_hand = set()  # the tables whose row for unseen ids the callback has changed
        self.rows_of = {f"t{index}": {} for index in range(len(job.tables))}  # by table and raw id, for files

    def start(self, columns):
        """Start at step 0 on this data: afresh, or as `checkpoint.extend` does."""
        job, old = self.job, self.model
        rows = {f"t{index}": count for index, (count, _, _) in enumerate(job.tables)}
        for name, known in self.rows_of.items() if job.source in FILES else ():
            for raw in sorted(set(columns[name].flatten().tolist()) - known.keys()):
                known[raw] = len(known)
            rows[name] = len(known) + 1
        self.model = user.Lopsided(
            job.tables, rows, job.tie, job.branch, job.masked, job.norm, job.wide, job.level, job.hooked
        )
        for table in self.model.tables.values():
            table.sparse = True
        if job.frozen:
            self.model.get_submodule(job.frozen).requires_grad_(False)
        states = {} if old is None else self._states(old)
        dense = [each for name, each in self.model.named_parameters() if not name.startswith("tables.")]
        self.optimizers = [getattr(torch.optim, job.optimizer)(dense, **OPTIMIZERS[job.optimizer])]
        self.optimizers += [REFERENCES[job.rule]([each.weight], TABLES_LR) for each in self.model.tables.values()]
        if old is not None:
            self.model.norm.load_state_dict(old.norm.state_dict())
            self._inherit(dict(old.named_parameters()), states)
        halving = torch.optim.lr_scheduler.StepLR
        self.schedules = [halving(each, 2, 0.5) for each in self.optimizers] if job.schedule else []
        self.average = {name: each.detach().clone() for name, each in self.model.named_parameters()}
        self.columns, self.step = self.encoded(columns), 0

    def _states(self, model):
        states = {each: state for optimizer in self.optimizers for each, state in optimizer.state.items()}
        return {name: states[each] for name, each in model.named_parameters() if each in states}

    def _inherit(self, weights, states):
        def grown(old, fresh):
            """Known ids keep their rows, new ones follow, and the unseen row is last."""
            return old if len(old) == len(fresh) else torch.cat([old[:-1], fresh[len(old) - 1 : -1], old[-1:]])

        for name, parameter in self.model.named_parameters():
            parameter.data = grown(weights[name].data, parameter.data)
            owner = next(each for each in self.optimizers if parameter in set(each.param_groups[0]["params"]))
            for key, value in states.get(name, {}).items() if parameter.requires_grad else ():
                has_rows = torch.is_tensor(value) and value.dim()
                fresh = value.new_zeros(len(parameter), *value.shape[1:]) if has_rows else None
                owner.state[parameter][key] = grown(value, fresh) if has_rows else value

    def encoded(self, columns):
        def rows(name):
            return columns[name].clone().apply_(self.rows_of[name].__getitem__)

        return columns | {name: rows(name) for name in self.rows_of if self.job.source in FILES}

    def train(self, batches):
        """Take a step on each list of sample numbers."""
        for samples in batches:
            self.model.zero_grad()
            user.loss_of(self.model, {name: values[samples] for name, values in self.columns.items()}).backward()
            grads = [each.grad for each in self.model.parameters() if each.grad is not None]
            if self.job.clip:
                norm = torch.stack([each.to_dense().norm() for each in grads]).norm()
                for each in grads:
                    each.mul_((self.job.clip / (norm + 1e-6)).clamp(max=1))
            for optimizer in self.optimizers:
                if any(each.grad is not None for each in optimizer.param_groups[0]["params"]):
                    optimizer.step()
            for schedule in self.schedules:
                schedule.step()
            for name, each in self.model.named_parameters():
                self.average[name].lerp_(each.detach(), 0.25)
            self.step += 1
            if self.step == self.job.meddle:
                unseen = {name: table.weight[-1].clone() for name, table in self.model.tables.items()}
                user.meddle(self.model)
                self.set_by_hand |= {
                    name for name, row in unseen.items() if not row.equal(self.model.tables[name].weight[-1])
                }
            if self.step == self.job.thaw:
                self.model.first.requires_grad_()

    def served(self):
        """The model that scores and is exported: with the averaged weights, if the job keeps those."""
        rows = {name: len(table.weight) for name, table in self.model.tables.items()}
        job = self.job
        model = user.Lopsided(job.tables, rows, job.tie, job.branch, job.masked, job.norm, job.wide, job.level)
        model.norm.load_state_dict(self.model.norm.state_dict())
        model.level = self.model.level
        for name, each in model.named_parameters():
            each.data.copy_(self.average[name] if self.job.ema else self.model.get_parameter(name))
        for name in model.tables.keys() - self.set_by_hand if self.job.source in FILES else ():
            table = model.tables[name]
            table.weight.data[-1] = table.weight.data[:-1].mean(0)  # no batch has trained the row for unseen ids
        return model.requires_grad_(False).eval()
