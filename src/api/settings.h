#pragma once

namespace tempra::api {

/// Reads the environment again, and passes any change on. Each public call that depends on
/// settings, but for a run, starts with this.
void refresh_settings();

/// Starts, stops or paces the recording and its reports as the settings ask.
void refresh_tracking();

}  // namespace tempra::api
