"""The Python rank of TestAPythonRankSharesTheJob: the same calls, in the same order."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
me = dist.get_rank()
other = 1 - me


def of(rank):
    return torch.arange(4.0) + 10 * rank


def check(got, want):
    assert torch.equal(got, want), (got, want)


dist.barrier()

x = of(me)
dist.all_reduce(x)
check(x, of(0) + of(1))

x = of(me)
dist.reduce(x, me, dist.ReduceOp.MAX)
check(x, of(1))

x = of(me)
dist.broadcast(x, other)
check(x, of(other))

parts = [torch.empty(4), torch.empty(4)]
dist.all_gather(parts, of(me))
check(parts[other], of(other))

whole = torch.empty(8)
dist.all_gather_into_tensor(whole, of(me))
check(whole, torch.cat([of(0), of(1)]))

dist.gather(of(me), dst=other)

dist.scatter(x, [of(5), of(6)], src=me)
check(x, of(5 + me))

dist.reduce_scatter_tensor(x, whole)
check(x, 2 * of(me))

dist.all_to_all_single(whole, torch.cat([of(2 * me), of(2 * me + 1)]))
check(whole, torch.cat([of(me), of(2 + me)]))

dist.send(of(7), other)
dist.recv(x, other)
check(x, of(8))

pair = dist.new_group([0, 1])
x = of(me)
dist.all_reduce(x, dist.ReduceOp.PRODUCT, group=pair)
check(x, of(0) * of(1))

dist.barrier()
dist.destroy_process_group()
