// A c10d store, as Go holds it.
#pragma once

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace gallop::dist {

struct Store {
  c10::intrusive_ptr<c10d::Store> store;

  // The part of the store that a group's backend for `device` uses, named as PyTorch names it.
  c10::intrusive_ptr<c10d::Store> of(const std::string& group, const std::string& device) const {
    c10::intrusive_ptr<c10d::Store> part = store;
    for (const std::string& prefix : {std::string("default_pg"), group + "/", device + "/"}) {
      part = c10::make_intrusive<c10d::PrefixStore>(prefix, part);
    }
    return part;
  }
};

}  // namespace gallop::dist
