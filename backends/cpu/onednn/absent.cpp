// For a build without oneDNN.
#include "tactics.h"

namespace tempra::cpu {

std::string describe_onednn() { return {}; }

void offer_onednn(const sdk::Region& /*region*/, const ir::Node& /*anchor*/, Offers& /*offers*/) {}

}  // namespace tempra::cpu
