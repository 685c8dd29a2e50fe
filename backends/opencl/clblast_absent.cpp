#include "clblast.h"

namespace tempra::opencl {

std::vector<Tactic> clblast_tactics(const sdk::Region& /*region*/) { return {}; }

bool has_clblast() { return false; }

sdk::LibraryDescription describe_clblast() {
  return {"CLBlast", "", "",
          "the back end was built without its header; install libclblast-dev and build it again"};
}

}  // namespace tempra::opencl
