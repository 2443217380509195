/** The kernel's state, and its use against its grant, in a notebook's toolbar. */

import { NotebookPanel } from '@jupyterlab/notebook';
import { caretDownIcon, ReactWidget, ToolbarButtonComponent, UseSignal } from '@jupyterlab/ui-components';
import { Menu } from '@lumino/widgets';
import * as React from 'react';

import { IStatus } from './api';
import * as format from './format';
import { NotebookKernel } from './kernel';
import { Bar, State } from './parts';
import { chooseSize } from './size';

const NEARLY_FULL = 0.85;

/** The toolbar measures an item once, so the item is made anew whenever it gains or loses a meter. */
export function addToToolbar(panel: NotebookPanel, kernel: NotebookKernel, menu: Menu): void {
  let item: ReactWidget | null = null;
  let shape = '';
  const refresh = (): void => {
    const wanted = !kernel.status ? '' : kernel.status.resources.GPU ? 'raykernels-gpu' : 'raykernels';
    if (wanted === shape) {
      return;
    }
    shape = wanted;
    panel.toggleClass('rk-mod-ray', Boolean(shape));
    item?.dispose();
    item = null;
    if (shape) {
      item = ReactWidget.create(
        <UseSignal signal={kernel.changed}>{() => <Item kernel={kernel} menu={menu} />}</UseSignal>
      );
      item.addClass('rk-Toolbar');
      if (!panel.toolbar.insertAfter('spacer', shape, item)) {
        panel.toolbar.addItem(shape, item);
      }
    }
  };
  kernel.changed.connect(refresh, panel);
  refresh();
}

function Item({ kernel, menu }: { kernel: NotebookKernel; menu: Menu }): JSX.Element | null {
  const anchor = React.useRef<HTMLSpanElement>(null);
  const { status } = kernel;
  if (!status) {
    return null;
  }
  const { CPU = 0, memory = 0, GPU = 0 } = status.resources;
  const { usage, gpus } = status;
  const busy = gpus.reduce((sum, gpu) => sum + gpu.busy, 0);
  const openMenu = (): void => {
    const { left, bottom } = anchor.current!.getBoundingClientRect();
    menu.open(left, bottom);
    menu.activateNextItem();
  };
  return (
    <>
      <button
        className="rk-Status"
        title={describe(status)}
        aria-haspopup="dialog"
        onClick={() => void chooseSize(kernel)}
      >
        <State state={status.state} />
        <Meter name="CPU" used={usage?.cpu} granted={CPU} />
        <Meter name="memory" used={usage?.memory} granted={memory} />
        {GPU > 0 && <Meter name="GPU" used={gpus.length ? busy : undefined} granted={GPU} />}
      </button>
      <span ref={anchor}>
        <ToolbarButtonComponent
          icon={caretDownIcon}
          tooltip="Checkpoints, and more for this Ray kernel"
          onClick={openMenu}
        />
      </span>
    </>
  );
}

function Meter({ name, used, granted }: { name: string; used?: number; granted: number }): JSX.Element {
  const share = granted && used ? used / granted : 0;
  const figures = [used, granted || undefined]
    .filter(value => value !== undefined)
    .map(value => format.amount(name, value));
  if (figures.length === 2 && figures[0].slice(-3) === figures[1].slice(-3) && name === 'memory') {
    figures[0] = figures[0].slice(0, -4); // The unit is said once.
  }
  return (
    <span className="rk-Meter" data-resource={name} data-full={name === 'memory' && share > NEARLY_FULL}>
      <span>
        {name !== 'memory' && <span className="rk-Faint">{name} </span>}
        {figures.join(' / ')}
      </span>
      {granted > 0 && <Bar share={share} />}
    </span>
  );
}

function describe(status: IStatus): string {
  const lines = [
    `${status.name}${status.host ? ` on ${status.host}` : ''}, with ${format.resources(status.resources)}.`,
    status.reason && format.sentence(status.reason),
    format.EXPLANATIONS[status.state],
    ...status.gpus.map(
      gpu =>
        `A GPU is ${Math.round(100 * gpu.busy)}% busy, with ${format.size(gpu.memory)} of ${format.size(gpu.total)} in use.`
    ),
    status.is_detached && 'It goes on running when Jupyter stops.',
    status.shared_with && `It is shared with ${status.shared_with}.`,
    'Click to change its size.'
  ];
  return lines.filter(Boolean).join('\n');
}
