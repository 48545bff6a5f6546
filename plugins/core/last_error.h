// No exception crosses the C interface: each becomes a status, with its message in dk_last_error.
#pragma once

#include <exception>

#include "core/deformkit.h"

namespace dk {

// The message starts with `subject`, unless that is null.
dk_status set_last_error(const char* subject, const std::exception& error) noexcept;

template <class Body>
dk_status guarded(const char* subject, Body body) noexcept {
  try {
    body();
    return DK_OK;
  } catch (const std::exception& error) {
    return set_last_error(subject, error);
  }
}

}  // namespace dk
