// Plugins that the loader must refuse: too new, with no functions, and with no entry point.
#include "tempra/plugin.h"

#ifndef BROKEN_MUTE
const tempra_plugin* tempra_plugin_entry(const tempra_host* /*host*/) {
#ifdef BROKEN_NEW
  static const tempra_plugin table = {sizeof table, TEMPRA_PLUGIN_ABI_VERSION + 1, "new"};
#else
  static const tempra_plugin table = {sizeof table, TEMPRA_PLUGIN_ABI_VERSION, "short"};
#endif
  return &table;
}
#endif
