// For libtempra-runtime.
#include "tuning.h"

#include "base/error.h"

namespace tempra::api {

const bool kHasBuilder = false;

Engine retune(plan::EngineFile /*file*/, device::Device& /*device*/, builder::Tuning /*tuning*/,
              bool /*in_part*/, const std::string& problem, const std::string& /*name*/) {
  fail(ErrorCode::unsupported, "{}", problem);
}

}  // namespace tempra::api
