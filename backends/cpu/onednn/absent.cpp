// For a build without oneDNN.
#include "tactics.h"

namespace tempra::cpu {

std::string describe_onednn() { return {}; }

void offer_onednn(const sdk::Region& /*region*/, const ir::Node& /*anchor*/, Offers& /*offers*/) {}

sdk::LibraryDescription diagnose_onednn() {
  return {"oneDNN", "", "",
          "Tempra was built without it, and its own kernels serve; docs/cpu.md says how to add it"};
}

}  // namespace tempra::cpu
