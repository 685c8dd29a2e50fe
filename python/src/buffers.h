// Host memory to and from NumPy, through Python's buffer protocol.
#pragma once

#include <optional>

#include "dlpack.h"

namespace tempra::python {

/// Views a NumPy array that is dense, aligned and of a native type. Nothing for anything else.
std::optional<Buffer> from_plain_array(nb::handle object, bool writable);

/// The type slots by which a Buffer on the host lends its bytes.
const PyType_Slot* buffer_slots();

}  // namespace tempra::python
