/** Shows and steers Ray kernels in JupyterLab. A notebook on another kernel is left as it is. */

import { ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { Menu } from '@lumino/widgets';

import { messageOf, Server } from './api';
import { addBanner } from './banner';
import { goBack, save, undo } from './checkpoints';
import { NotebookKernel } from './kernel';
import { ClusterPanel } from './panel';
import { applyRemembered, chooseSize } from './size';
import { addToToolbar } from './toolbar';

const CATEGORY = 'Ray Kernel';

async function detach(kernel: NotebookKernel): Promise<void> {
  const text = await kernel
    .act('detach')
    .then(() => 'The kernel now goes on running when Jupyter stops, and this notebook finds it again.', messageOf);
  kernel.update({ note: { text, level: 'info' } });
}

const ACTIONS: Record<string, [label: string, run: (kernel: NotebookKernel) => Promise<void>]> = {
  resize: ['Change the Size…', chooseSize],
  undo: ["Undo the Last Cell's Changes to Variables", undo],
  save: ['Save a Checkpoint of the Variables…', save],
  restore: ['Go Back to a Checkpoint of the Variables…', goBack],
  detach: ['Keep Running When Jupyter Stops', detach]
};

function activate(
  app: JupyterFrontEnd,
  tracker: INotebookTracker,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null
): void {
  const { commands, shell } = app;
  const server = new Server(app.serviceManager.serverSettings);
  const kernels = new WeakMap<NotebookPanel['context'], NotebookKernel>();
  const current = (): NotebookKernel | null =>
    (tracker.currentWidget && kernels.get(tracker.currentWidget.context)) ?? null;

  const panel = new ClusterPanel(server, current, path => void commands.execute('docmanager:open', { path }));
  shell.add(panel, 'left', { rank: 250 });
  restorer?.add(panel, panel.id);
  tracker.currentChanged.connect(() => panel.refresh());

  const menu = new Menu({ commands });
  for (const [name, [label, run]] of Object.entries(ACTIONS)) {
    commands.addCommand(`raykernels:${name}`, {
      label,
      execute: () => run(current()!),
      isEnabled: () => Boolean(current()?.status) && !(name === 'detach' && current()?.status?.is_detached),
      isToggled: name === 'detach' ? () => Boolean(current()?.status?.is_detached) : undefined
    });
  }
  commands.addCommand('raykernels:panel', {
    label: 'Show All Ray Kernels',
    execute: () => shell.activateById(panel.id)
  });
  for (const name of [...Object.keys(ACTIONS), 'panel']) {
    menu.addItem({ command: `raykernels:${name}` });
    palette?.addItem({ command: `raykernels:${name}`, category: CATEGORY });
  }

  tracker.widgetAdded.connect((_, notebook) => {
    let kernel = kernels.get(notebook.context);
    if (!kernel) {
      kernel = new NotebookKernel(notebook.context, server);
      kernel.started.connect(started => void applyRemembered(started));
      kernels.set(notebook.context, kernel);
    }
    addToToolbar(notebook, kernel, menu);
    addBanner(notebook, kernel);
  });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'raykernels:plugin',
  description: 'Shows and steers Ray kernels.',
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette, ILayoutRestorer],
  activate
};

export default plugin;
