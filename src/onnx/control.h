// Branches and loops over values of any kind. A subgraph has a builder of its own, and may read
// only the values that are passed to it. Constants and known sizes stay so.
#pragma once

#include <functional>
#include <optional>

#include "onnx/compound.h"

namespace tempra::onnx {

/// Gives the results of one side. It may be called more than once, and with the outer builder.
using Side = std::function<Values(bool taken, FoldingBuilder& builder, const Values& passed)>;

/// `condition` is one bool. Results that differ in rank between the sides are unranked.
Values branch(const Value& condition, const Values& passed, const Side& side);

/// Runs `body` for each variant that the first `count` values may take, so that none of those is
/// unranked there. A variant that the body refuses fails only the runs that take it.
Values dispatch(const Values& passed, size_t count,
                const std::function<Values(FoldingBuilder& builder, const Values& passed)>& body);

struct Loop {
  struct Trip {
    Values outputs;  ///< The next carried values, then those that are scanned.
    std::optional<Value> condition;
  };
  /// `trip` is the trip's number, as an int64 scalar.
  using Step = std::function<Trip(Value trip, const Values& carried, const Values& passed)>;

  std::optional<Value> trips;  ///< The most, as an int64 scalar.
  Value condition;             ///< A bool scalar, for the first trip.
  Values initial;
  Values passed;
  /// For each carried value, whether it is a sequence that the body only adds to, at its end.
  std::vector<bool> appends;

  /// Gives the last carried values, then each scanned one stacked on a new first axis.
  Values run(const Step& step) const;
};

/// A loop of `trips` trips, which never waits for the device. `step` gives what Trip::outputs
/// holds.
Values repeat(
    const Dim& trips, const Values& initial, const Values& passed,
    const std::function<Values(Value trip, const Values& carried, const Values& passed)>& step);

}  // namespace tempra::onnx
