import { LabIcon } from '@jupyterlab/ui-components';

export const rayIcon = new LabIcon({
  name: 'raykernels:icon',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <g class="jp-icon3" fill="#616161">
      <path d="M6 11.1 18.6 3.3l.9 1.4L9 11.2h10v1.6H9l10.5 6.5-.9 1.4L6 12.9z"/>
      <circle cx="6" cy="12" r="4"/><circle cx="19" cy="4" r="2.6"/>
      <circle cx="19" cy="12" r="2.6"/><circle cx="19" cy="20" r="2.6"/>
    </g>
  </svg>`
});
