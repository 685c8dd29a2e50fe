// Determinants and inverses in primitives: Gauss-Jordan elimination on a whole batch at once.
#pragma once

#include "ir/builder.h"

namespace tempra::ir {

ValueId spell_determinant(Builder& builder, ValueId matrices);
ValueId spell_inverse(Builder& builder, ValueId matrices);

}  // namespace tempra::ir
